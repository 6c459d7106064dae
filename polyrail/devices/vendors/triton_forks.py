"""Upstream Triton serves NVIDIA and AMD only. Other vendors ship a fork under the same name."""

import logging

from polyrail.devices.probing import import_failure
from polyrail.ops import Op

logger = logging.getLogger(__name__)


def forked_kernels(*backends: str, cure: str, wide_indices: bool = True) -> list[type[Op]]:
    """Returns the Triton kernels if one of the vendor's `backends` loads.

    Without the vendor's backend, Triton would generate code for NVIDIA.
    """
    failures = []
    for backend in backends:
        if (failure := import_failure(backend)) is None:
            from polyrail.devices.kernels import triton

            return triton.kernels(wide_indices=wide_indices)
        failures.append(failure)
    logger.warning("The Triton kernels are off: %s. Install %s.", " and ".join(failures), cure)
    return []
