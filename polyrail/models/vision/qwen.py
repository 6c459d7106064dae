"""The towers of Qwen2.5-VL, Qwen3-VL and Qwen3.5, which read an image of any size as one tile.

The patches come in the order of the squares that become tokens, and have RoPE by row and column.
"""

import math
from itertools import product

import torch
from torch import Tensor, nn

from polyrail import ops
from polyrail.models.config import Config
from polyrail.models.images import Tile
from polyrail.models.layers.basic import Embedding, Linear, Norm, RopeAngles
from polyrail.models.layers.blocks import Block, Mlp
from polyrail.models.layers.rope import rope_section
from polyrail.models.vision_tower import VisionTower, patch_attention, patch_batch
from polyrail.models.weight_names import ConvKernel, Stored, WeightNames

OURS, STORED = "tower.blocks.{}", "visual.blocks.{}"
LAYERS = {
    "tower.patches": "visual.patch_embed.proj",
    f"{OURS}.attention_norm": f"{STORED}.norm1",
    f"{OURS}.attention.qkv": f"{STORED}.attn.qkv",
    f"{OURS}.attention.out": f"{STORED}.attn.proj",
    f"{OURS}.mlp_norm": f"{STORED}.norm2",
}
EPS = 1e-6


class Merger(nn.Module):
    """Makes one token of each square of patches. Its norm covers either a patch or a square."""

    def __init__(self, norm: Norm, square_width: int, text_width: int) -> None:
        super().__init__()
        self.norm, self.square_width = norm, square_width
        self.up = Linear(square_width, [square_width], True, ops.Activation(kind="gelu"))
        self.down = Linear(square_width, [text_width], bias=True)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        x, residual = (one.view(-1, self.norm.op.width) for one in (x, residual))
        return self.down.forward(self.up(self.norm.of(x, residual).view(-1, self.square_width)))


class QwenTower(VisionTower):
    layers: dict[str, Stored]

    def __init__(self, vision: Config, patch_size: int, has_patch_bias: bool) -> None:
        super().__init__()
        vision.require("in_channels", 3)
        self.width, self.heads = vision.size("hidden_size"), vision.size("num_heads", 16)
        self.patch_size = vision.size("patch_size", patch_size)
        self.merge_size = vision.size("spatial_merge_size", 2)
        self.square_width = self.width * self.merge_size**2
        self._kernel = 3, vision.size("temporal_patch_size", 2), self.patch_size, self.patch_size
        self.patches = Linear(math.prod(self._kernel), [self.width], has_patch_bias)
        half = self.width // self.heads // 2
        exponents = torch.arange(0, half, 2, dtype=torch.float32, device="cpu") / half
        theta = rope_section(vision).positive("rope_theta", 10_000)
        self.angles = RopeAngles(1 / theta**exponents)

    def coordinates(self, tile: Tile) -> Tensor:
        """[2, patches], on the host: the row and the column of each patch."""
        size = self.merge_size
        rows, columns = torch.arange(tile.rows), torch.arange(tile.columns)
        grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij"))
        by_square = grid.view(2, tile.rows // size, size, tile.columns // size, size)
        return by_square.transpose(2, 3).reshape(2, -1)

    def angles_at(self, coordinates: Tensor, on: torch.device) -> Tensor:
        """The first half of a head's pairs turn with the row, and the others with the column."""
        by_axis = [
            self.angles(axis.to(on, torch.int32)).unflatten(1, (2, -1)) for axis in coordinates
        ]
        return torch.cat(by_axis, dim=2).flatten(1)

    def added_to(self, names: WeightNames) -> WeightNames:
        return names.but(
            layers=LAYERS | self.layers,
            stacked={"tower.patches.weight": ConvKernel(size=self._kernel)},
            ignored=tuple(pattern for pattern in names.ignored if pattern != "visual.*"),
        )


class Qwen25Tower(QwenTower):
    """Most of its blocks attend only within windows of the image."""

    def __init__(self, config: Config, text_width: int) -> None:
        super().__init__(vision := config.section("vision_config"), 14, has_patch_bias=False)
        gate = ops.Activation(kind=vision.activation("hidden_act", "silu"), gated=True)
        self.blocks = nn.ModuleList(
            Block(
                Norm("rms", self.width, EPS),
                patch_attention(self.width, self.heads, has_rope=True),
                Norm("rms", self.width, EPS),
                Mlp(self.width, vision.size("intermediate_size", 3420), gate, bias=True),
            )
            for _ in range(vision.size("depth", 32))
        )
        self.merger = Merger(Norm("rms", self.width, EPS), self.square_width, text_width)
        self._full_blocks = block_numbers(vision, "fullatt_block_indexes", [7, 15, 23, 31])
        tokens_in_window = vision.size("window_size", 112) // self.patch_size // self.merge_size
        self._window = tokens_in_window * self.merge_size
        self.layers = {
            f"{OURS}.mlp.up": (f"{STORED}.mlp.gate_proj", f"{STORED}.mlp.up_proj"),
            f"{OURS}.mlp.down": f"{STORED}.mlp.down_proj",
            "tower.merger.norm": "visual.merger.ln_q",
            "tower.merger.up": "visual.merger.mlp.0",
            "tower.merger.down": "visual.merger.mlp.2",
        }

    def forward(self, tile: Tile) -> list[Tensor]:
        on, coordinates = tile.patches.device, self.coordinates(tile)
        window_row, window_column = coordinates // self._window
        # A stable sort puts each window's patches together, and keeps each square whole.
        windows, order = (window_row * tile.columns + window_column).sort(stable=True)
        sizes = windows.unique_consecutive(return_counts=True)[1].tolist()
        windowed, whole = patch_batch(sizes, on), patch_batch([len(order)], on)
        angles = self.angles_at(coordinates[:, order], on)
        state = self.patches(tile.patches[order.to(on)]), None
        for index, block in enumerate(self.blocks):
            state = block(*state, whole if index in self._full_blocks else windowed, angles)
        return [self.merger(*state)[order[:: self.merge_size**2].argsort().to(on)]]


class Qwen3Tower(QwenTower):
    """Adds learnt positions, and with DeepStack gives the output of some inner blocks too."""

    def __init__(self, config: Config, text_width: int) -> None:
        super().__init__(vision := config.section("vision_config"), 16, has_patch_bias=True)
        self._side = math.isqrt(count := vision.size("num_position_embeddings", 2304))
        self.positions = Embedding(count, self.width)
        activation = ops.Activation(kind=vision.activation("hidden_act", "gelu_pytorch_tanh"))
        self.blocks = nn.ModuleList(
            Block(
                Norm("layer", self.width, EPS),
                patch_attention(self.width, self.heads, has_rope=True),
                Norm("layer", self.width, EPS),
                Mlp(self.width, vision.size("intermediate_size", 4304), activation, bias=True),
            )
            for _ in range(vision.size("depth", 27))
        )
        self.merger = Merger(Norm("layer", self.width, EPS), self.square_width, text_width)
        self._deepstack_blocks: list[int] = []
        if config.values["model_type"] == "qwen3_vl":  # Qwen3.5 ignores the setting.
            self._deepstack_blocks = block_numbers(vision, "deepstack_visual_indexes", [8, 16, 24])
        self.num_deepstack = len(self._deepstack_blocks)
        self.deepstack = nn.ModuleList(
            Merger(Norm("layer", self.square_width, EPS), self.square_width, text_width)
            for _ in self._deepstack_blocks
        )
        mergers = {"merger": "merger", "deepstack.{}": "deepstack_merger_list.{}"}
        parts = {"norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}
        self.layers = {
            "tower.positions": "visual.pos_embed",
            f"{OURS}.mlp.up": f"{STORED}.mlp.linear_fc1",
            f"{OURS}.mlp.down": f"{STORED}.mlp.linear_fc2",
            **{
                f"tower.{merger}.{part}": f"visual.{mergers[merger]}.{parts[part]}"
                for merger, part in product(mergers, parts)
            },
        }

    def forward(self, tile: Tile) -> list[Tensor]:
        on, coordinates = tile.patches.device, self.coordinates(tile)
        batch, angles = patch_batch([len(tile.patches)], on), self.angles_at(coordinates, on)
        state = self.patches(tile.patches), self._learnt_positions(tile, coordinates)
        deepstack = []
        for index, block in enumerate(self.blocks):
            state = block(*state, batch, angles)
            if index in self._deepstack_blocks:
                deepstack.append(self.deepstack[self._deepstack_blocks.index(index)](*state))
        return [self.merger(*state), *deepstack]

    def _learnt_positions(self, tile: Tile, coordinates: Tensor) -> Tensor:
        """Stretches the square table of positions over the image, by bilinear interpolation."""
        on, last = tile.patches.device, self._side - 1

        def neighbours(places: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
            exact = places * last / max(count - 1, 1)
            below, share = exact.int(), exact.frac()
            return [(below, 1 - share), ((below + 1).clamp(max=last), share)]

        total = torch.zeros(len(tile.patches), self.width, device=on)
        for (row, row_share), (column, column_share) in product(
            neighbours(coordinates[0], tile.rows), neighbours(coordinates[1], tile.columns)
        ):
            corner = self.positions((row * self._side + column).to(on))
            total += corner * (row_share * column_share).to(on)[:, None]
        return total.to(tile.patches.dtype)


def block_numbers(vision: Config, key: str, default: list[int]) -> list[int]:
    numbers = vision.values.get(key, default)
    if not (isinstance(numbers, list) and all(type(one) is int for one in numbers)):
        raise vision.complaint(key, "a list of layer numbers")
    return numbers
