"""`polyrail devices`."""

from contextlib import closing
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from polyrail import EngineOptions
from polyrail.cli.answers import load
from polyrail.cli.flags import DEFAULT_ENGINE, EngineFlags, Switch
from polyrail.cli.terminal import show_json, show_table
from polyrail.errors import DeviceError, OptionError

if TYPE_CHECKING:
    from polyrail.ops.registry import OpRegistry


def devices(
    *,
    model: str | None = None,
    check: Annotated[str | None, Parameter(metavar="NAME")] = None,
    json: Switch = False,
    engine: EngineFlags = DEFAULT_ENGINE,
) -> None:
    """List the devices, and the implementation that serves each op.

    Args:
        model: Load this model and list its ops, in place of every op's conformance cases.
        check: Test this device against the CPU reference: every op's cases, and tiny models.
        json: Print one JSON object.
    """
    if check is not None:
        if model is not None:
            raise OptionError("--check makes its own tiny models. Omit --model.")
        if engine.device not in ("auto", check):
            raise OptionError("--check names the device. Omit --device.")
        from polyrail.cli.device_check import run_checks

        run_checks(replace(engine, device=check), json)
        return

    from polyrail.devices import survey
    from polyrail.ops.base import dtype_name

    if model is None:
        registry = _bind_cases(engine)
        device, dtype, quantization = registry.device.name, dtype_name(registry.dtype), None
        bindings = list(registry.bindings)
    else:
        with load(model, engine) as loaded:
            info = loaded.info
        device, dtype, quantization = info.device, info.dtype, info.quantization
        bindings = list(info.ops)
    bindings.sort(key=lambda binding: binding.op)
    findings = survey()
    if json:
        found = [{"name": f.name, "available": f.available, "detail": f.detail} for f in findings]
        ops = [asdict(binding) for binding in bindings]
        show_json(
            {
                "devices": found,
                "device": device,
                "dtype": dtype,
                "quantization": quantization,
                "ops": ops,
            }
        )
        return
    show_table(
        "Devices, in the order that --device auto prefers",
        ("device", "available", "detail"),
        [(f.name, "yes" if f.available else "no", f.detail) for f in findings],
    )
    show_table(
        f"\nOps on {device}, in {f'{quantization} with {dtype}' if quantization else dtype}",
        ("op", "served by", "fell back because"),
        [(binding.op, binding.provider, "; ".join(binding.refusals)) for binding in bindings],
    )


def _bind_cases(options: EngineOptions) -> "OpRegistry":
    import torch

    from polyrail.devices import open_device
    from polyrail.ops.cases import all_cases

    with closing(open_device(options.device, options.threads, options.device_ids)) as device:
        dtype = device.dtypes[0] if options.dtype == "auto" else getattr(torch, options.dtype)
        if dtype not in device.dtypes:
            raise DeviceError(f"The device {device.name!r} has no {options.dtype}. Omit --dtype.")
        registry = device.registry(dtype, reference=options.ops == "reference")
        registry.logs_fallbacks = False  # the table shows them
        for case in all_cases():
            registry.bind(case.op)
    return registry
