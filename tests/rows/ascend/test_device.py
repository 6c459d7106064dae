"""What the device decides when it opens."""

import pytest

from polyrail.devices import Claim, open_device
from polyrail.devices.vendors.ascend import Ascend
from tests.rows.ascend import wheel


def test_npu_is_a_name_for_it():
    assert open_device("npu").name == "ascend"


@pytest.mark.parametrize(("level", "graphs"), [("1", True), ("2", False)])
def test_graphs_are_off_where_torch_npu_refuses_to_capture(monkeypatch, caplog, level, graphs):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", level)
    assert (open_device("ascend").recorder is not None) == graphs
    assert ("TASK_QUEUE_ENABLE=2" in caplog.text) != graphs


@pytest.mark.parametrize(
    ("claim", "segments"), [(Claim(), 1800), (Claim(ranks=2), 600), (Claim(launched=True), 600)]
)
def test_graphs_that_hold_collectives_get_a_smaller_budget(claim, segments):
    assert Ascend(claim).max_graph_segments == segments


def test_its_identity_names_each_layer_of_the_stack():
    expected = {"chip": "A2", "torch_npu": wheel.VERSION, "cann": "9.1.0", "driver": "25.5.0"}
    assert expected.items() <= open_device("ascend").identity().items()
