"""Merges a LoRA adapter into a checkpoint's tensors, which then change as they are read."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from polyrail.errors import ModelError
from polyrail.models.checkpoints.checkpoint import Checkpoint
from polyrail.models.decoder import Decoder
from polyrail.models.layers.basic import Experts, Linear, parameter
from polyrail.models.loading.adapter import ADVICE, INNER, Adapter
from polyrail.models.weight_names import Part

EXPERTS = re.compile(r"layers\.(\d+)\.\w+\.experts")
ROUTER = re.compile(r"layers\.(\d+)\.mlp\.(gate|router)")
"""transformers' modules have these names, whatever a family's checkpoints call their tensors."""


def vocabulary_size(adapter: Adapter, model: Decoder) -> int | None:
    """The size of the vocabulary that the adapter was trained with, if it is not the model's."""
    names = model.names
    tables = [names.layers.get(layer) for layer in ("embedding", "head")]
    for module, tensors in adapter.modules.items():
        if names.bare(module) in tables and (table := tensors.get("weight")) is not None:
            adapter.check_shape(module, table.shape, (len(table), model.head.op.in_features))
            return len(table) if len(table) != model.vocab_size else None
    return None


def merge_adapter(adapter: Adapter, checkpoint: Checkpoint, model: Decoder) -> None:
    _Merger(adapter, checkpoint, model).merge()


class _Merger:
    def __init__(self, adapter: Adapter, checkpoint: Checkpoint, model: Decoder) -> None:
        self._adapter, self._checkpoint, self._model = adapter, checkpoint, model
        self._names = names = model.names
        self._stored = names.by_bare_name(checkpoint.shapes)
        self._tables = [f"{names.layers[layer]}.weight" for layer in ("embedding", "head")]
        self._owners = {
            part.name: (name, part)
            for name, _ in model.named_parameters()
            for part in names.parts(model, name)
        }

    def merge(self) -> None:
        names, modules = self._names, self._adapter.modules
        adapted = {f"{names.bare(module)}.weight": tensors for module, tensors in modules.items()}
        of_tables = [adapted[table] for table in self._tables if table in adapted]
        # PEFT adapts a tied embedding and head separately, but trains their new tokens together.
        if self._model.embedding is None and any("token_rows" not in one for one in of_tables):
            self._untie()
        has_a_table = any("weight" in one for one in of_tables)
        for table in filter(self._stored.__contains__, self._tables if has_a_table else ()):
            self._resize(self._stored[table], is_replaced="weight" in adapted.get(table, ()))
        for module, tensors in modules.items():
            bare = names.bare(module)
            if names.ignores(f"{bare}."):
                continue
            if experts := EXPERTS.fullmatch(bare.replace(INNER, "")):
                self._add_to_experts(module, int(experts[1]))
                continue
            if router := ROUTER.fullmatch(bare):
                bare = str(names.layers.get("blocks.{}.mlp.router", bare)).format(router[1])
            if f"{bare}.weight" == self._tables[1] and self._tables[1] not in self._stored:
                bare = self._tables[0].removesuffix(".weight")  # They are tied.
            self._merge_module(module, bare, tensors)

    def _merge_module(self, module: str, bare: str, tensors: dict[str, Tensor]) -> None:
        for kind in tensors.keys() & ("weight", "bias"):  # a tensor that was trained whole
            name = self._stored_name(f"{bare}.{kind}")
            self._adapter.check_shape(module, tensors[kind].shape, self._checkpoint.shapes[name])
            self._checkpoint.changes[name] = tensors[kind].clone
        if "token_rows" in tensors:
            self._replace_tokens(module, self._stored_name(f"{bare}.weight"))
        if tensors.keys() - ("weight", "bias", "token_rows"):
            self._add_to_weight(module, bare)
        if "b_bias" in tensors:
            self._add_to_bias(module, bare)

    def _change(self, name: str, change: Callable[[Tensor], Tensor]) -> None:
        """`change` takes the tensor in float32, after any earlier change."""
        checkpoint = self._checkpoint
        earlier = checkpoint.changes.get(name) or partial(checkpoint.read_stored, name)
        checkpoint.changes[name] = lambda: change(earlier().float())

    def _add_to_weight(self, module: str, bare: str) -> None:
        adapter, name = self._adapter, self._stored_name(f"{bare}.weight")
        (a, b), magnitude = adapter.factors(module), adapter.modules[module].get("magnitude")
        owner = self._owners.get(f"{bare}.weight")
        transposed = owner and owner[1].transposed and name not in self._checkpoint.matrices
        shape = self._checkpoint.shapes[name]
        adapter.check_shape(module, (len(b), a.shape[1]), shape[::-1] if transposed else shape)
        # DoRA has a magnitude for each output, and an embedding's outputs are its columns.
        inputs = 0 if f"{bare}.weight" == self._tables[0] else 1
        if magnitude is not None:
            adapter.check_shape(module, magnitude.shape, (len(b) if inputs else a.shape[1],))
        scale = adapter.scale(module, rank=len(a))

        def merged(base: Tensor) -> Tensor:
            weight = torch.addmm(base.T if transposed else base, b.float(), a.float(), alpha=scale)
            if magnitude is not None:
                weight *= (magnitude / weight.norm(dim=inputs)).unsqueeze(inputs)
            return weight.T if transposed else weight

        self._change(name, merged)

    def _add_to_bias(self, module: str, bare: str) -> None:
        """A layer that has no bias gets one, which is zero for its other projections."""
        adapter, weight = self._adapter, f"{bare}.weight"
        path = self._owners[weight][0].removesuffix(".weight") if weight in self._owners else ""
        if not (path and isinstance(layer := self._model.get_submodule(path), Linear)):
            raise ModelError(
                f"The adapter in {adapter.folder} has a lora_bias for {module}. {ADVICE}"
            )
        if layer.bias is None:
            with layer.weight.device:
                layer.bias = parameter(len(layer.weight))
        for part in self._names.parts(self._model, f"{path}.bias"):
            if part.name not in self._stored:
                self._declare(part.name, part.shape, partial(torch.zeros, part.shape))
        bias, name = adapter.modules[module]["b_bias"], self._stored[f"{bare}.bias"]
        adapter.check_shape(module, bias.shape, self._checkpoint.shapes[name])
        scale = adapter.scale(module, rank=len(adapter.factors(module)[0]))
        self._change(name, lambda base: base + scale * bias.float())

    def _add_to_experts(self, module: str, block: int) -> None:
        """The factors hold all experts. Only their shapes tell which projection they are for."""
        adapter, blocks = self._adapter, self._model.blocks[block : block + 1]
        layers = [named for one in blocks for named in one.named_modules(prefix=f"blocks.{block}")]
        path, layer = next((named for named in layers if isinstance(named[1], Experts)), ("", None))
        if layer is None:
            raise adapter.mismatch(f"changes {module}, which the model does not have")
        op, (a, b) = layer.op, adapter.factors(module)
        shapes = {"up": (op.up_rows, op.width), "down": (op.width, op.inner)}
        if not module.endswith(INNER):  # Of two wrappers, the outer one has the down projection.
            shapes = dict(reversed(shapes.items()))
        kind = next((kind for kind in shapes if shapes[kind] == (len(b), a.shape[1])), None)
        if kind is None or len(a) % op.experts:
            raise ModelError(
                f"The adapter in {adapter.folder} has factors for {module} that fit neither "
                f"projection of these experts. It is for another model, or from an older PEFT. "
                f"{ADVICE}"
            )
        up_name = "gate_up_proj" if op.activation.gated else "up_proj"
        target = f"{module.replace(INNER, '')}.{up_name if kind == 'up' else 'down_proj'}"
        lefts = b.float().unflatten(1, (-1, op.experts)).permute(2, 0, 1)
        rights = a.float().unflatten(0, (op.experts, -1)) * adapter.scale(
            target, len(a) // op.experts
        )
        first_row = 0
        for part in self._names.parts(self._model, f"{path}.{kind}"):
            name = self._stored_name(part.name)
            is_matrix = name in self._checkpoint.matrices
            self._change(
                name, partial(_with_experts_update, part, is_matrix, first_row, lefts, rights)
            )
            first_row += part.shape[0]

    def _replace_tokens(self, module: str, name: str) -> None:
        adapter = self._adapter
        rows, ids = (
            adapter.modules[module]["token_rows"],
            adapter.config.values.get("trainable_token_indices"),
        )
        if isinstance(ids, dict):
            ids = next(
                (one for key, one in ids.items() if module.endswith(key)),
                next(iter(ids.values()), None),
            )
        entries, width = self._checkpoint.shapes[name]
        if not (
            isinstance(ids, list) and all(type(one) is int and 0 <= one < entries for one in ids)
        ):
            raise adapter.config.complaint("trainable_token_indices", f"ids below {entries}")
        adapter.check_shape(module, rows.shape, (len(ids), width))
        self._change(name, lambda table: table.index_copy(0, torch.tensor(ids), rows.float()))

    def _resize(self, name: str, is_replaced: bool) -> None:
        (stored, width), size = self._checkpoint.shapes[name], self._model.vocab_size
        if stored == size:
            return
        if size > stored and not is_replaced:
            raise ModelError(
                f"The adapter in {self._adapter.folder} was trained with {size - stored} added "
                f"tokens, and does not hold their rows of {name}. Save it with "
                "save_embedding_layers=True."
            )
        self._checkpoint.shapes[name] = size, width
        self._change(name, lambda table: table[:size])

    def _untie(self) -> None:
        checkpoint = self._checkpoint
        for present, absent in (self._tables, self._tables[::-1]):
            if present in self._stored and absent not in self._stored:
                name = self._stored[present]
                self._declare(
                    absent, checkpoint.shapes[name], partial(checkpoint.read_stored, name)
                )

    def _declare(self, name: str, shape: tuple[int, ...], read: Callable[[], Tensor]) -> None:
        """Adds a tensor that the checkpoint does not have."""
        checkpoint, self._stored[name] = self._checkpoint, name
        checkpoint.shapes[name], checkpoint.dtypes[name] = shape, torch.float32
        checkpoint.changes[name] = read

    def _stored_name(self, bare: str) -> str:
        if bare not in self._stored:
            raise self._adapter.mismatch(f"changes {bare}, which the model does not have")
        return self._stored[bare]


def _with_experts_update(
    part: Part, is_matrix: bool, first_row: int, lefts: Tensor, rights: Tensor, base: Tensor
) -> Tensor:
    """`lefts[e] @ rights[e]` is an expert's update, in the row order of transformers' parameter."""
    if part.stacked is None:
        expert, row = divmod(first_row, lefts.shape[1])
        return base + lefts[expert, row : row + part.shape[0]] @ rights[expert]
    update = lefts @ rights
    if is_matrix:  # It is read as one matrix, in our own order.
        return base + replace(part.stacked, transposed=False).unstack(update)
    return base + (update.mT if part.stacked.transposed else update)
