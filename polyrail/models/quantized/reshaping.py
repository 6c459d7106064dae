"""Changes a skeleton's layers, where they could not hold a checkpoint's matrices as stored."""

from collections.abc import Iterable, Mapping

from polyrail.models.decoder import Decoder
from polyrail.models.layers.basic import Embedding, QuantizedEmbedding
from polyrail.models.layers.blocks import SelfAttention, UnfusedAttention
from polyrail.models.quantized.format import Matrix

QKV = "blocks.{}.attention.qkv"


def fit_layers_to(model: Decoder, matrices: Mapping[str, Matrix]) -> None:
    """`matrices` are by their bare names. GGUF's files need both of these changes."""
    names = model.names
    if type(model.embedding) is Embedding and f"{names.layers['embedding']}.weight" in matrices:
        entries, width = model.embedding.weight.shape
        with model.embedding.weight.device:
            model.embedding = QuantizedEmbedding(width, [entries], bias=False)
    if isinstance(stored := names.layers.get(QKV), tuple) and QKV not in names.converted:

        def differ(index: int) -> bool:
            parts = [matrices.get(f"{name.format(index)}.weight") for name in stored]
            return all(parts) and len({one.quantization for one in parts if one}) > 1

        unfuse_attention(model, filter(differ, range(len(model.blocks))))


def unfuse_attention(model: Decoder, indices: Iterable[int]) -> None:
    for index in indices:
        if type(fused := getattr(model.blocks[index], "attention", None)) is SelfAttention:
            model.blocks[index].attention = UnfusedAttention(fused)
            model.unfused_blocks += (index,)
            apart = zip("qkv", model.names.layers[QKV], strict=True)
            model.names = model.names.but(layers={QKV.replace("qkv", x): name for x, name in apart})
