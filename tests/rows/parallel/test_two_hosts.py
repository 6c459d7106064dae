"""Two network namespaces, joined only to each other, serve a model under torchrun."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from polyrail import Engine, SamplingParams
from polyrail.models.loading.hub import fetch
from tests.core.parallel.support import is_gone, wait_until
from tests.rows.parallel.commands import running, url_of
from tests.tiny import SMOL

ADDRESSES = "192.0.2.1", "192.0.2.2"  # set aside for examples
PROMPT, TOKENS = list(range(1000, 1040)), 24
BLOCKS, WIDTH, VOCABULARY, ROWS = 30, 576, 49152, len(PROMPT) + TOKENS - 1
BYTES = {
    "tp": 4 * (2 * WIDTH * (2 * BLOCKS + 1) * ROWS + VOCABULARY * TOKENS) // 2,
    "pp": 4 * WIDTH * ROWS,
}
"""What a rank sends for that request, by the formulas in docs/parallel.md."""
CLIENT = """
import json, sys, httpx
print(httpx.post(sys.argv[1], json=json.loads(sys.argv[2]), timeout=60, trust_env=False).text)
"""


def ip(*words):
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def hosts():
    names = [f"polyrail-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as made:
        for name in names:
            ip("netns", "add", name)
            made.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for interface in ("lo", "wire"):
                ip("-n", name, "link", "set", interface, "up")
        yield names


def bytes_sent(host):
    return json.loads(ip("-n", host, "-j", "-s", "link", "show", "wire"))[0]["stats64"]["tx"][
        "bytes"
    ]


@pytest.mark.parametrize(("kind", "ending"), [("tp", "a rank dies"), ("pp", "a host vanishes")])
def test_they_serve_one_model_until_one_is_lost(hosts, tmp_path, kind, ending):
    with Engine(SMOL, dtype="float32") as engine:
        params = SamplingParams(max_tokens=TOKENS, ignore_eos=True)
        expected = engine.generate(PROMPT, params)[0].outputs[0].text
    folder, logs = fetch(SMOL, "huggingface", weights=True), [tmp_path / host for host in hosts]
    with ExitStack() as held:
        launchers = []
        for index, host in enumerate(hosts):
            command = [
                *("ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run"),
                *("--nnodes", 2, "--node-rank", index, "--master-addr", ADDRESSES[0]),
                *("-m", "polyrail", "serve", "--model", folder, "--served-model-name", "smol"),
                *(f"--{kind}", 2, "--dtype", "float32", "--threads", 1),
            ]
            launchers.append(held.enter_context(running(command, logs[index])))
        url = f"{url_of(launchers[0], logs[0])}/v1/completions"
        before = bytes_sent(hosts[1])
        asked = {"model": "smol", "prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0}
        body = json.dumps(asked | {"ignore_eos": True})
        answer = json.loads(ip("netns", "exec", hosts[0], sys.executable, "-c", CLIENT, url, body))
        assert answer["choices"][0]["text"] == expected

        formula, sent = BYTES[kind], bytes_sent(hosts[1]) - before
        print(f"{kind} 2: rank 1 sent {sent} bytes, and the formula gives {formula}")
        assert formula <= sent < 1.5 * formula

        ranks = [rank for launcher in launchers for rank in launcher.children()]
        if ending == "a rank dies":
            ranks[1].kill()
        else:
            ip("-n", hosts[1], "link", "set", "wire", "down")
        wait_until(lambda: "Rank 1 died" in logs[0].read_text(), 15)
        wait_until(lambda: all(map(is_gone, ranks)), 30)


def test_rank_0_may_know_itself_only_by_a_loopback_address(hosts, tiny, tmp_path):
    """Debian maps a host's own name to 127.0.1.1, and torchrun gives the name as MASTER_ADDR."""
    with ExitStack() as held:
        ranks = []
        for rank, master in enumerate(["127.0.1.1", ADDRESSES[0]]):
            command = [
                *("ip", "netns", "exec", hosts[rank], sys.executable, "-m", "polyrail"),
                *("generate", "--model", tiny, "--prompt", "A", "--max-tokens", 2, "--tp", 2),
            ]
            variables = os.environ | {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": master}
            ranks.append(held.enter_context(running(command, tmp_path / f"{rank}", env=variables)))
        assert [rank.wait(120) for rank in ranks] == [0, 0]
