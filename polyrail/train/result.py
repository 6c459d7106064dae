"""Makes the last checkpoint into a model in its published layout, or an adapter in PEFT's."""

import math
import shutil
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from polyrail import ops
from polyrail.export.folder import staged_folder, writing
from polyrail.export.tensors import Tensors, as_stored, stored_order, with_rows
from polyrail.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, config_path, read_json
from polyrail.models.loading.adapter import WRAPPER
from polyrail.models.loading.hub.names import split_revision
from polyrail.train.files import flush, write_json
from polyrail.train.lora import module_of, pair_names
from polyrail.train.plan import Plan
from polyrail.train.tensor_store import read_whole


def write_adapter(plan: Plan, checkpoint: Path, target: Path) -> None:
    names, rank, tensors = plan.source.model.names, plan.settings.lora_rank, {}
    shapes = {
        f"weight/{name}": shape
        for part in plan.adapted
        for name, shape in zip(
            pair_names(part), [(rank, part.shape[1]), (part.shape[0], rank)], strict=True
        )
    }
    trained = read_whole(checkpoint, shapes)
    for part in plan.adapted:
        a, b = pair_names(part)
        tensors[WRAPPER + names.in_full(a)] = trained[f"weight/{a}"]
        tensors[WRAPPER + names.in_full(b)] = trained[f"weight/{b}"][stored_order(part)]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **_base_model(plan.settings.model),
        "r": rank,
        "lora_alpha": plan.settings.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": plan.adapted[0].transposed,
        "target_modules": _target_modules(plan),
        "inference_mode": True,
    }
    with writing(target):
        target.mkdir()
        write_json(target / ADAPTER_CONFIG, config)
        save_file(tensors, weights := target / ADAPTER_WEIGHTS[0], {"format": "pt"})
        shutil.copymode(target / ADAPTER_CONFIG, weights)
        flush(weights)


def _base_model(model: str) -> dict[str, str]:
    """PEFT does not understand `NAME@REVISION`, and has a key of its own for the revision."""
    name, revision = (model, None) if Path(model).is_dir() else split_revision(model)
    return {"base_model_name_or_path": name} | ({"revision": revision} if revision else {})


def write_model(plan: Plan, checkpoint: Path, target: Path, dtype: torch.dtype) -> None:
    source, names, original = plan.source, plan.source.model.names, plan.original
    spelt = names.by_bare_name(original.shapes if original else ())
    parts = [part for name in plan.trained for part in plan.parts[name]]
    # What a 16-bit checkpoint keeps in float32, such as a router's selection bias, stays so.
    is_mixed = original is not None and original.dtype != torch.float32
    precise = {
        name
        for name in spelt
        if original and is_mixed and original.dtypes[spelt[name]] == torch.float32
    }
    with staged_folder(
        target, sum(math.prod(part.shape) for part in parts) * dtype.itemsize
    ) as staged:
        for name, values in _trained(plan, checkpoint):
            staged.add(
                [
                    (
                        spelt.get(name) or names.in_full(name),
                        values if name in precise else values.to(dtype),
                    )
                ]
            )
        if original:
            # A checkpoint's duplicate of a tied head is left out, since it would now be stale.
            done = {part.name for part in parts} | set(names.embedding_copies)
            done |= {"lm_head.weight"} if "head.weight" in plan.trained else set()
            staged.add((spelt[name], original.read(spelt[name])) for name in spelt.keys() - done)
        staged.describe(source.folder, _config(plan, dtype))


def _trained(plan: Plan, checkpoint: Path) -> Tensors:
    """Yields the trained tensors, with only one block in memory at a time."""
    for _, names in groupby(plan.trained, lambda name: name.split(".")[:2]):
        shapes = {f"weight/{name}": plan.whole(name).whole for name in names}
        for key, values in read_whole(checkpoint, shapes).items():
            for part, rows in with_rows(plan.parts[key.removeprefix("weight/")]):
                yield part.name, as_stored(part, values[rows].view(part.shape))


def _config(plan: Plan, dtype: torch.dtype) -> dict[str, Any]:
    config = read_json(config_path(plan.source.folder))
    config |= {key: ops.dtype_name(dtype) for key in ("dtype", "torch_dtype") if key in config}
    return config | {"tie_word_embeddings": plan.is_tied}


def _target_modules(plan: Plan) -> list[str]:
    """Short names such as q_proj, or full names if a short one would match another module."""
    assert plan.original is not None
    names = plan.source.model.names
    adapted = [module_of(part) for part in plan.adapted]
    others = {names.bare(name).rpartition(".")[0] for name in plan.original.shapes} - {*adapted}
    short = {module.rpartition(".")[2] for module in adapted}
    if short.isdisjoint(module.rpartition(".")[2] for module in others):
        return sorted(short)
    return list(map(names.in_full, adapted))
