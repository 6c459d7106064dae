"""SigLIP's encoder, with the projections that Idefics3 (SmolVLM) and Gemma 3 put after it."""

import math

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.config import Config
from polyrail.models.images import Tile
from polyrail.models.layers.basic import Embedding, Linear, Norm
from polyrail.models.layers.blocks import Block, Mlp
from polyrail.models.vision_tower import VisionTower, patch_attention, patch_batch
from polyrail.models.weight_names import ConvKernel, WeightNames

OURS, STORED = "tower.blocks.{}", "encoder.layers.{}"
LAYERS = {
    "tower.patches": "embeddings.patch_embedding",
    "tower.positions": "embeddings.position_embedding",
    f"{OURS}.attention_norm": f"{STORED}.layer_norm1",
    f"{OURS}.attention.qkv": tuple(f"{STORED}.self_attn.{x}_proj" for x in "qkv"),
    f"{OURS}.attention.out": f"{STORED}.self_attn.out_proj",
    f"{OURS}.mlp_norm": f"{STORED}.layer_norm2",
    f"{OURS}.mlp.up": f"{STORED}.mlp.fc1",
    f"{OURS}.mlp.down": f"{STORED}.mlp.fc2",
    "tower.norm": "post_layernorm",
}


class Siglip(VisionTower):
    def __init__(self, vision: Config) -> None:
        super().__init__()
        vision.require("num_channels", 3)
        self.width, self.patch_size = vision.size("hidden_size"), vision.size("patch_size")
        self.side = vision.size("image_size", 224) // self.patch_size
        self.eps = vision.number("layer_norm_eps", 1e-6)
        heads, inner = vision.size("num_attention_heads"), vision.size("intermediate_size", 3072)
        activation = ops.Activation(kind=vision.activation("hidden_act", "gelu_pytorch_tanh"))
        self.patches = Linear(3 * self.patch_size**2, [self.width], bias=True)
        self.positions = Embedding(self.side**2, self.width)
        self.blocks = nn.ModuleList(
            Block(
                Norm("layer", self.width, self.eps),
                patch_attention(self.width, heads),
                Norm("layer", self.width, self.eps),
                Mlp(self.width, inner, activation, bias=True),
            )
            for _ in range(vision.size("num_hidden_layers", 12))
        )
        self.norm = Norm("layer", self.width, self.eps)

    def encode(self, tile: Tile, position_ids: Tensor) -> Tensor:
        batch = patch_batch([len(tile.patches)], on := tile.patches.device)
        state = self.patches(tile.patches), self.positions(position_ids.to(on, torch.int32))
        for block in self.blocks:
            state = block(*state, batch)
        return self.norm.of(*state)

    def added_to(self, names: WeightNames) -> WeightNames:
        return names.but(
            prefixes=(*names.prefixes, "vision_tower.", "vision_model."),
            layers=LAYERS,
            stacked={"tower.patches.weight": ConvKernel(size=(3, *[self.patch_size] * 2))},
            ignored=("*.inv_freq", "*.position_ids", "head.*"),
        )


def squares(x: Tensor, tile: Tile, size: int) -> Tensor:
    """Groups the patches in squares: [patches, width] -> [squares, size * size, width]."""
    grid = x.view(tile.rows // size, size, tile.columns // size, size, -1)
    return grid.transpose(1, 2).reshape(-1, size * size, x.shape[1])


class Idefics3Tower(Siglip):
    """A pixel shuffle joins each square of patches into one token."""

    def __init__(self, config: Config, text_width: int) -> None:
        usual = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
        vision = config.section("vision_config")
        super().__init__(vision.changed(**usual | vision.values))
        self.merge_size = config.size("scale_factor", 2)
        self.projection = Linear(self.width * self.merge_size**2, [text_width], bias=False)

    def forward(self, tile: Tile) -> list[Tensor]:
        position_ids = self._nearest(tile.rows)[:, None] * self.side + self._nearest(tile.columns)
        x = self.encode(tile, position_ids.flatten())
        return [self.projection(squares(x, tile, self.merge_size).flatten(1))]

    def _nearest(self, count: int) -> Tensor:
        """Each patch's learnt position on one axis.

        The model was trained with these float32 fractions. Their rounding moves some patches by
        one place, so exact integer arithmetic would give other results.
        """
        edges = torch.arange(1 / self.side, 1, 1 / self.side, device="cpu")
        step = 1 / torch.tensor(count, device="cpu")
        return torch.bucketize(torch.arange(count, device="cpu") * step, edges, right=True)

    def added_to(self, names: WeightNames) -> WeightNames:
        projection = {"tower.projection": "connector.modality_projection.proj"}
        return super().added_to(names).but(layers=projection)


class Gemma3Tower(Siglip):
    """Each square of patches is averaged into one token."""

    def __init__(self, config: Config, text_width: int) -> None:
        usual = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
        vision = config.section("vision_config")
        super().__init__(vision.changed(**usual | vision.values))
        self.bidirectional_tokens = config.size("mm_tokens_per_image", 256)
        tokens_in_a_row = math.isqrt(self.bidirectional_tokens)
        if tokens_in_a_row**2 != self.bidirectional_tokens or self.side % tokens_in_a_row:
            raise config.complaint("mm_tokens_per_image", f"the square of a divisor of {self.side}")
        self.merge_size = self.side // tokens_in_a_row
        self.projection_norm = Norm("rms", self.width, self.eps)
        self.projection = Linear(self.width, [text_width], bias=False)

    def can_read(self, tile: Tile) -> bool:
        return tile.rows == tile.columns == self.side

    def forward(self, tile: Tile) -> list[Tensor]:
        x = self.encode(tile, torch.arange(self.side**2))
        pooled = squares(x, tile, self.merge_size).float().mean(1).to(x.dtype)
        return [self.projection(self.projection_norm.of(pooled))]

    def added_to(self, names: WeightNames) -> WeightNames:
        stored = "multi_modal_projector.mm_"
        names = super().added_to(names)
        return names.but(
            layers={"tower.projection_norm": f"{stored}soft_emb_norm"},
            parameters={"tower.projection.weight": f"{stored}input_projection_weight"},
            transposed=(*names.transposed, "tower.projection"),
            converted={"tower.projection_norm": lambda weight: weight.float() + 1},
        )
