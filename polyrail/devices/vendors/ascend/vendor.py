"""torch-npu's ops, and whether the chip and the installed release have them."""

import torch

from polyrail.ops import Op

npu = torch.ops.npu
"""Empty until torch-npu is imported, which the probe does."""

SOC_VERSIONS = {
    "310P": range(200, 210),
    "A2": range(220, 230),
    "A3": range(250, 260),
    "950": range(260, 261),
}
A2_AND_A3 = ("A2", "A3")
A2_AND_LATER = (*A2_AND_A3, "950")


def chip_name(soc_version: int) -> str:
    known = (name for name, versions in SOC_VERSIONS.items() if soc_version in versions)
    return next(known, f"SoC {soc_version}")


class Kernel(Op):
    @property
    def provider(self) -> str:
        return "torch-npu"

    def lacks(self, name: str, chips: tuple[str, ...], optional: str | None = None) -> str | None:
        """Returns why the op `name`, or its argument `optional`, is unavailable here, or else None.

        It reads the op's schema and not the version, because ops are backported to older releases.
        """
        if self.device.chip not in chips:
            return f"{name} is for the {' or '.join(chips)}, and this chip is {self.device.chip}"
        if not hasattr(npu, name):
            return f"this release has no {name}; upgrade torch-npu"
        arguments = getattr(npu, name).default._schema.arguments
        if optional and not any(
            one.name == optional and one.has_default_value() for one in arguments
        ):
            return f"this release's {name} has no optional {optional}; upgrade torch-npu"
        return None
