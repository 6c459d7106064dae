"""A process group of one rank on the device's backend, eager and captured."""

import sys

import torch

from ci.hardware.shared import DEVICE
from polyrail import ops
from polyrail.core.distributed.topology import LOOPBACK
from polyrail.core.distributed.world import new_local_store
from polyrail.devices import open_device
from polyrail.devices.groups import process_group

device, (store, _) = open_device(DEVICE), new_local_store()
peers = ops.Peers(process_group(device.collective_backend, store, 0, 1, LOOPBACK, 30))
all_reduce, x = ops.AllReduce(peers=peers), torch.ones(4, 64, device=device.torch_device)
results = {"eager": bool((all_reduce(x) == 1).all().cpu())}
if (recorder := device.recorder) and device.captures_collectives:
    with recorder.warming_up():  # type: ignore[attr-defined]
        all_reduce(x)
    recorder.begin()
    total = all_reduce(x)
    replay = recorder.end()
    x.fill_(3)
    replay()
    results["captured"] = bool((total == 3).all().cpu())
    del replay
    device.close()  # the graph must go before its group
for label, passed in results.items():
    print("ok  " if passed else "FAIL", f"{label} all-reduce on {device.collective_backend}")
sys.exit(not all(results.values()))
