"""The off-host device behind an entry point, which is how workers find a device."""

import os
from unittest import mock

from polyrail.devices import hookimpl
from tests import offhost
from tests.rows.offhost.conftest import Captured


class Cards(Captured):
    name = "offhost"
    collective_backend = "offhost"
    captures_collectives = offhost.Collectives.is_capturable = "CAPTURES_COLLECTIVES" in os.environ

    def __init__(self, claim):
        super().__init__(claim)
        if os.environ.get("FAILING_RANK") == str(claim.rank):
            self.recorder.begin = mock.Mock(side_effect=RuntimeError("no more streams"))


@hookimpl
def polyrail_device():
    return Cards
