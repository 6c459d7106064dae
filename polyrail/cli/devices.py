"""`polyrail devices`."""

from contextlib import closing
from dataclasses import asdict, replace
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from polyrail import EngineOptions
from polyrail.cli.answers import load
from polyrail.cli.flags import DEFAULT_ENGINE, EngineFlags, Switch
from polyrail.cli.terminal import show, show_json, show_table
from polyrail.errors import DeviceError, OptionError

if TYPE_CHECKING:
    from polyrail.devices.store import Record
    from polyrail.ops.registry import OpRegistry


def devices(
    *,
    model: str | None = None,
    check: Annotated[str | None, Parameter(metavar="NAME")] = None,
    json: Switch = False,
    engine: EngineFlags = DEFAULT_ENGINE,
) -> None:
    """List the devices, the implementation that serves each op, and what tuning chose.

    Args:
        model: Load this model and list its ops, in place of every op's conformance cases. This
            also checks and tunes its kernels, so that later starts need not.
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
    checks, tuning, folder = _read_store(replace(engine, device=device))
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
                "checks": checks,
                "tuning": tuning,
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
    if failed := [
        (one["subject"], one["provider"], one["fault"]) for one in checks if one["fault"]
    ]:
        show_table("\nFailed their check on this card", ("what", "kernel", "fault"), failed)
    if tuning:
        rows = [(one["subject"], one.get("chosen", ""), _reasons(one)) for one in tuning]
        show_table("\nTuned on this card", ("what", "chosen", "why"), rows)
    if checks or tuning:
        show(
            f"\n{len(checks) - len(failed)} of {len(checks)} checks on first use have passed. "
            f"To check and tune again, delete {folder}."
        )


def _read_store(options: EngineOptions) -> tuple[list["Record"], list["Record"], Path]:
    """The verdicts and the choices for every model that has run on the card, and their folder."""
    from polyrail.devices import open_device, tuning
    from polyrail.devices.checking import checker

    with closing(open_device(options.device, options.threads, options.device_ids[:1])) as device:
        store = device.store
    checks, choices = (
        sorted(store.all(kind), key=itemgetter("subject")) for kind in (checker.KIND, tuning.KIND)
    )
    return checks, choices, store.folder


def _reasons(choice: "Record") -> str:
    fastest_first = sorted(choice["seconds"].items(), key=itemgetter(1))
    times = [f"{label}: {seconds * 1e6:.1f} µs" for label, seconds in fastest_first]
    return "; ".join([*times, *(f"{label}: {why}" for label, why in choice["failures"].items())])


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
