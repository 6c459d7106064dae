"""The checks and choices that need only a model's config, and so precede the download."""

from collections.abc import Iterator

from polyrail.errors import ModelError, OptionError
from polyrail.export.tensors import is_reversible
from polyrail.models.families.llama import Llama
from polyrail.models.layers.blocks import Block
from polyrail.models.loading.loader import ModelSource
from polyrail.models.weight_names import Part
from polyrail.quantize.scale_groups import has_scale_groups, matrix_names

GROUP_SIZES = (128, 64, 32)
"""The group sizes that other programs' AWQ kernels support, the most usual first."""
AT_LOAD = "`--quantization int4` or `int8` quantises any model as it loads."


def suitable_model(source: ModelSource) -> Llama:
    model, values = source.model, source.config.values
    if source.format or source.gguf:
        found = "a GGUF file" if source.gguf else "already quantised"
        raise ModelError(f"{source.name} is {found}. Give the original checkpoint.")
    if not (isinstance(model, Llama) and all(map(has_scale_groups, model.blocks))):
        raise ModelError(
            f"The model_type {values.get('model_type')!r} cannot be calibrated: that needs a "
            "decoder whose blocks are all like Llama's, with plain attention and a gated MLP. "
            + AT_LOAD
        )
    for name, _ in model.blocks.named_parameters("blocks"):
        for part in model.names.parts(model, name):
            is_plain = not part.transposed and part.name.endswith((".weight", ".bias"))
            if not (is_plain and is_reversible(part)):
                raise ModelError(f"The layout of {part.name} has no AWQ form. {AT_LOAD}")
    for part in _matrices(model):
        if part.shape[0] % 8 or part.shape[1] % min(GROUP_SIZES):
            raise ModelError(
                f"{part.name} has the shape {list(part.shape)}, and AWQ needs multiples of 8 and "
                f"{min(GROUP_SIZES)}. {AT_LOAD}"
            )
    return model


def chosen_group_size(model: Llama, wanted: int | None) -> int:
    widths = sorted({part.shape[1] for part in _matrices(model)})
    fitting = [size for size in GROUP_SIZES if not any(width % size for width in widths)]
    if wanted is not None and wanted not in fitting:
        raise OptionError(
            f"The group size must be 32, 64 or 128 and divide the model's widths "
            f"({', '.join(map(str, widths))}), and is {wanted}. "
            f"Choose from: {', '.join(map(str, fitting))}."
        )
    return wanted or fitting[0]


def expected_bytes(model: Llama, group_size: int) -> int:
    """The size of the new checkpoint, assuming 16 bits for the tensors that stay floats."""
    everything = sum(parameter.numel() for parameter in model.parameters())
    quantized = sum(part.shape[0] * part.shape[1] for part in _matrices(model))
    return 2 * (everything - quantized) + quantized // 2 + quantized // group_size * 5 // 2


def _matrices(model: Llama) -> Iterator[Part]:
    for index, block in enumerate(model.blocks):
        assert isinstance(block, Block)
        for name in matrix_names(block):
            yield from model.names.parts(model, f"blocks.{index}.{name}")
