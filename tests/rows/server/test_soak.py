"""2,000 requests from 64 clients, against `polyrail serve` with SmolLM2 and a small cache."""

import psutil

from tests.server.servers import NAME, in_a_process
from tests.server.soak import SMALL_CACHE, Soak
from tests.tiny import SMOL

MOST_GROWTH = 16 * 2**20


def test_the_server_stays_up_and_exact():
    with in_a_process(SMOL, *SMALL_CACHE, "--response-store-bytes", 100_000) as served:
        soak, process, sizes = Soak(served, kinds=60), psutil.Process(served.process.pid), []
        for _ in range(4):
            metrics = soak.run(requests=500, clients=64)
            sizes.append(process.memory_info().rss)
            preemptions = metrics["preemptions_total"]
            print(dict(soak.done), f"{preemptions:.0f} preemptions, {sizes[-1] / 2**20:.1f} MiB")
        assert soak.done.total() == 2004
        assert preemptions > 0
        assert sizes[-1] - sizes[0] < MOST_GROWTH  # the first round fills pools and recordings
        lines = served.log().partition(f"Serving {NAME} at {served.url}/v1\n")[2].splitlines()
        assert len(lines) > 1900  # A few clients hang up before they have sent their headers.
        assert [line for line in lines if line.split()[1] != "request"] == []
