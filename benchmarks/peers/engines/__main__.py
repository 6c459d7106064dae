"""An engine's process: loads the model, then times one call for each line of JSON on stdin."""

import json
import os
import sys
import time
from importlib import import_module

from peers.engines import Job


def main(module: str, job: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the engine prints goes to the log.
    loaded = import_module(f"peers.engines.{module}").load(Job(**json.loads(job)))
    for line in sys.stdin:
        prompts, tokens, beams = json.loads(line)
        start = time.perf_counter()
        outputs = loaded.generate(prompts, tokens, beams)
        reply = [time.perf_counter() - start, outputs, loaded.weight_bytes]
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
