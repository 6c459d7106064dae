"""Runs commands whose processes all end with the test."""

import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from tests.core.parallel.support import wait_until

POLYRAIL = [sys.executable, "-m", "polyrail"]


@contextmanager
def running(command, log, **options):
    with log.open("w") as file:
        words = list(map(str, command))
        process = psutil.Popen(words, stdout=file, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for one in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    one.kill()
        process.wait()
        print(log.read_text())  # pytest shows it if the test fails


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def url_of(server, log):
    def said():
        assert server.poll() is None, log.read_text()
        return re.search(r"(http://\S+)/v1", log.read_text())

    wait_until(said, 240)
    return said()[1]
