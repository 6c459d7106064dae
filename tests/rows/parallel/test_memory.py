"""What each rank holds of SmolLM2-1.7B, by the kernel's own count of its peak."""

import json

from polyrail.models.loading.hub import fetch
from tests.support import run_python

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
BLOCKS, KV_HEADS, HEAD_SIZE = 24, 32, 64
PEAKS = """
import json, re, sys
import psutil
from polyrail import Engine, SamplingParams
from tests.internals import runner_of
import polyrail.core.engine.data_parallel

def status(process, key):
    text = open(f"/proc/{process.pid}/status").read()
    return int(re.search(key + r":\\s+(\\d+)", text)[1]) * 1024

bare = status(psutil.Process(), "VmRSS")
with Engine(sys.argv[1], tp=2) as engine:
    (result,) = engine.generate("The capital of France is", SamplingParams(max_tokens=3))
    runner = runner_of(engine)
    peaks = [status(one, "VmHWM") for one in (psutil.Process(), *psutil.Process().children())]
    compact = hasattr(runner.device.native.calls, "compact_size")
    kv_bytes = runner.cache.bytes_per_token
    print(json.dumps([bare, peaks, compact, kv_bytes, result.outputs[0].text]))
"""


def test_each_of_two_ranks_peaks_under_60_percent_of_the_weights():
    folder = fetch(LARGE, "huggingface", weights=True)
    weights = (folder / "model.safetensors").stat().st_size
    bare, peaks, compact, kv_bytes, text = json.loads(run_python(PEAKS, folder))
    print(f"weights {weights}, Python and torch alone {bare}, peaks {peaks}")
    assert "Paris" in text
    assert len(peaks) == 2
    held = weights * (12 if compact else 16) / 16
    for peak in peaks:
        assert held / 2 < peak - bare < 0.6 * held
    assert kv_bytes == 2 * BLOCKS * (KV_HEADS // 2) * HEAD_SIZE * 2
