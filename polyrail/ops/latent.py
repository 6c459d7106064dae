from dataclasses import dataclass

import torch
from torch import Tensor

from polyrail.ops.base import Op


@dataclass(frozen=True, kw_only=True)
class LatentProjection(Op):
    """The matrix that expands a latent into each head's key and value, in latent attention (MLA).

    It is never applied to the cache. Its key half is absorbed into the queries, and its value half
    is applied to attention's output, so attention itself works on the latents.

    Before packing, `weight` is [heads * (key_dim + value_dim), rank], with each head's key first.
    """

    name = "latent_projection"

    heads: int
    rank: int
    key_dim: int
    rope_dim: int
    value_dim: int

    def absorb(self, q: Tensor, weight: Tensor) -> Tensor:
        """[tokens, heads * (key_dim + rope_dim)] -> [tokens, heads * (rope_dim + rank)].

        A head's last `rope_dim` values move unchanged to its front, where RoPE looks for them.
        """
        plain, rotary = q.unflatten(1, (self.heads, -1)).split([self.key_dim, self.rope_dim], -1)
        keys = self._by_head(weight)[:, : self.key_dim]
        absorbed = torch.einsum("thd,hdr->thr", plain, keys.to(q.dtype))
        return torch.cat([rotary, absorbed], dim=-1).flatten(1)

    def __call__(self, latents: Tensor, weight: Tensor) -> Tensor:
        """[tokens, heads * rank] -> [tokens, heads * value_dim]."""
        values = self._by_head(weight)[:, self.key_dim :].to(latents.dtype)
        return torch.einsum("thr,hdr->thd", latents.unflatten(1, (self.heads, -1)), values).flatten(
            1
        )

    def _by_head(self, weight: Tensor) -> Tensor:
        return weight.view(self.heads, self.key_dim + self.value_dim, self.rank)
