"""Whether a build of torch has code for a card, judged by `torch.cuda.get_arch_list()`.

A list that is empty, or has an entry of an unknown form, counts as having the code. Refusing a card
that works would be worse than accepting one that does not.
"""

import re
from collections.abc import Sequence


def has_cuda_code(built_for: Sequence[str], major: int, minor: int) -> bool:
    return not built_for or any(_runs_on_nvidia(entry, (major, minor)) for entry in built_for)


def has_hip_code(built_for: Sequence[str], arch: str) -> bool:
    return not built_for or any(_runs_on_amd(entry, arch) for entry in built_for)


def _runs_on_nvidia(entry: str, card: tuple[int, int]) -> bool:
    """`sm_80` is machine code, and `compute_80` is PTX, which the driver compiles for the card."""
    if (match := re.fullmatch(r"(sm|compute)_(\d+)([af]?)", entry)) is None:
        return True
    kind, number, suffix = match.groups()
    target = divmod(int(number), 10)
    if suffix == "a":  # specific to one architecture
        return card == target
    if kind == "sm" or suffix == "f":  # runs on later minor versions
        return card >= target and card[0] == target[0]
    return card >= target


def _runs_on_amd(entry: str, arch: str) -> bool:
    """An entry is like `gfx90a:xnack-`, or names a family, like `gfx10-3-generic`."""
    target = entry.partition(":")[0]
    if target.endswith("-generic"):
        return arch.startswith(target.removesuffix("-generic").replace("-", ""))
    return target == arch or not re.fullmatch(r"gfx[0-9a-f]+", target)
