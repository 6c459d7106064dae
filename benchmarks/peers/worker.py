"""An engine in a process of its own. It sleeps between its turns."""

import json
import select
import subprocess
from contextlib import suppress
from dataclasses import asdict

from peers.engines import Job
from peers.home import BenchError, Home
from peers.suites import module_of


class Worker:
    def __init__(self, home: Home, engine: str, job: Job) -> None:
        self._home, self._engine, self._job = home, engine, job
        self._log = home.folder / f"logs/{engine}.log"
        self._process: subprocess.Popen[str] | None = None
        self.weight_bytes: int | None = None
        """What a decoding step reads, as the engine reported it with its last reply."""

    def time(
        self, prompts: list[list[int]], tokens: int, beams: int, patience: float | None = None
    ) -> float | None:
        """The seconds that a call took, or None if it was ended after `patience` of them."""
        process = self._process = self._process or self._start()
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):  # The missing reply reports it.
            print(json.dumps([prompts, tokens, beams]), file=process.stdin, flush=True)
        if not select.select([process.stdout], [], [], patience)[0]:
            self.close()
            return None
        if not (reply := process.stdout.readline()):
            raise BenchError(f"{self._engine} stopped. {self._log} says why.")
        seconds, outputs, self.weight_bytes = json.loads(reply)
        if (lengths := [len(output) for output in outputs]) != [tokens] * len(prompts):
            raise BenchError(f"{self._engine} was asked for {tokens} tokens, and gave {lengths}.")
        return float(seconds)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _start(self) -> subprocess.Popen[str]:
        python, variables = self._home.launcher(module := module_of(self._engine))
        command = [str(python), "-m", "peers.engines", module, json.dumps(asdict(self._job))]
        pipe = subprocess.PIPE
        with self._log.open("w") as log:
            # Away from the working folder, whose packages `-m` would put first.
            return subprocess.Popen(
                command,
                stdin=pipe,
                stdout=pipe,
                stderr=log,
                text=True,
                env=variables,
                cwd=self._log.parent,
            )
