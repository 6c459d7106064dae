"""The off-host device behind an entry point, which is how workers find a device."""

import os
from unittest import mock

from polyrail import ops
from polyrail.devices import hookimpl
from tests import offhost
from tests.rows.offhost.conftest import Captured
from tests.rows.offhost.faulty import Tier


class Norm(Tier, ops.Norm):
    def __call__(self, x, residual, weight, bias):
        if str(self.device.torch_device.index) == os.environ["FAULTY_CARD"]:
            raise RuntimeError("an illegal instruction")
        return super().__call__(x, residual, weight, bias)


class Cards(Captured):
    checks_kernels = "FAULTY_CARD" in os.environ
    name = "offhost"
    collective_backend = "offhost"
    captures_collectives = offhost.Collectives.is_capturable = "CAPTURES_COLLECTIVES" in os.environ

    def __init__(self, claim):
        super().__init__(claim)
        if os.environ.get("FAILING_RANK") == str(claim.rank):
            self.recorder.begin = mock.Mock(side_effect=RuntimeError("no more streams"))

    def kernels(self):
        return [*([Norm] if self.checks_kernels else []), *super().kernels()]

    def identity(self):
        return {"card": str(self.torch_device.index)}


@hookimpl
def polyrail_device():
    return Cards
