"""`polyrail bench`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import product, starmap
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from polyrail.cli.answers import load
from polyrail.cli.bench.cells import cell
from polyrail.cli.bench.measure import Figures, Workload, check, measure
from polyrail.cli.bench.plot import check_plot, save_plot
from polyrail.cli.bench.remote import Remote, bench_server
from polyrail.cli.flags import (
    DEFAULT_ENGINE,
    INTEGER,
    INTEGERS,
    EngineFlags,
    Switch,
    require_positive,
)
from polyrail.cli.terminal import progress, show_json, show_table
from polyrail.core.engine.launcher import follow_if_launched
from polyrail.errors import OptionError

logger = logging.getLogger(__name__)

Sizes = Annotated[Sequence[int], INTEGERS, Parameter(show_default=lambda sizes: str(sizes[0]))]

NO_SERVER = Remote()
COLUMNS = {
    "batch_size": "batch",
    "input_len": "in",
    "output_len": "out",
    "ttft_ms": "TTFT\nms",
    "itl_ms": "ITL\nms",
    "prefill_tokens_per_s": "prefill\ntok/s",
    "decode_tokens_per_s": "decode\ntok/s",
    "output_tokens_per_s": "output\ntok/s",
    "decode_gb_per_s": "decode\nGB/s",
}


def bench(
    *,
    model: Annotated[str | None, Parameter(metavar="NAME")] = None,
    batch_size: Sizes = (1,),
    input_len: Sizes = (128,),
    output_len: Sizes = (32,),
    num_beams: Annotated[int, INTEGER] = 1,
    repeats: Annotated[int, INTEGER] = 3,
    plot: Path | None = None,
    json: Switch = False,
    remote: Remote = NO_SERVER,
    engine: EngineFlags = DEFAULT_ENGINE,
) -> None:
    """Measure speed at every combination of batch size and lengths.

    Prompts are random tokens, lengths are forced, and prefix caching is off.

    With --url, the requests go to a server, and the figures are throughput and percentiles.

    Args:
        model: A name on the hub, or a folder. With --url, the server's name for it.
        batch_size: How many requests start together.
        input_len: Tokens in each prompt.
        output_len: Tokens in each output.
        num_beams: Search with this many beams. Only a request's best output counts as tokens.
        repeats: Timed runs after the warm-up. The median one is reported.
        plot: Draw the figures in this PNG, SVG or PDF file.
        json: Print one line of JSON for each combination.
    """
    require_positive("--batch-size", *batch_size)
    require_positive("--input-len", *input_len)
    require_positive("--output-len", *output_len)
    require_positive("--num-beams", num_beams)
    require_positive("--repeats", repeats)
    if remote.url is not None:
        if (list(batch_size), num_beams, repeats, plot, engine) != (
            [1],
            1,
            3,
            None,
            DEFAULT_ENGINE,
        ):
            raise OptionError(
                "--batch-size, --num-beams, --repeats, --plot and the engine's flags are for a "
                "model that runs here. With --url, set the load with --concurrency or --rate."
            )
        bench_server(remote, model, list(dict.fromkeys(product(input_len, output_len))), json)
        return
    if model is None or remote != NO_SERVER:
        raise OptionError("Give --model, or else --url with the flags for a server.")
    follow_if_launched(model, engine)  # the plot is rank 0's
    if plot is not None:
        check_plot(plot)
    sizes = product(batch_size, input_len, output_len, [num_beams])
    workloads = list(starmap(Workload, dict.fromkeys(sizes)))

    with load(model, replace(engine, prefix_caching=False)) as loaded:
        for workload in workloads:
            check(loaded, workload)
        if max(batch_size) > (at_once := engine.max_batch_size // num_beams * engine.dp):
            logger.warning("Only %d requests run at once: see --max-batch-size.", at_once)
        setting = {
            "model": model,
            "dtype": loaded.info.dtype,
            "quantization": loaded.info.quantization,
            "device": loaded.info.device_description,
        }
        results = {}
        try:
            with progress("Workloads", len(workloads)) as advance:
                for workload in workloads:
                    results[workload] = measure(loaded, workload, repeats)
                    advance()
        finally:  # what was measured before a Ctrl-C is still worth having
            if results:
                _report(setting, results, json, plot)


def _report(
    setting: dict[str, str | None],
    results: Mapping[Workload, Figures],
    json: bool,
    plot: Path | None,
) -> None:
    held_in = "{quantization} with {dtype}" if setting["quantization"] else "{dtype}"
    title = f"{{model}} in {held_in} on {{device}}".format_map(setting)
    records = [setting | asdict(workload) | asdict(run) for workload, run in results.items()]
    if json:
        for record in records:
            show_json(record)
    else:
        rows = [[cell(record[name]) for name in COLUMNS] for record in records]
        show_table(title, list(COLUMNS.values()), rows, numeric=True)
    if any(figures.preemptions for figures in results.values()):
        logger.warning("Requests were preempted, which costs speed. Raise --kv-cache-memory.")
    if plot is not None:
        save_plot(plot, title, results)
