"""`polyrail bench --url`."""

import logging
import os
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import product
from typing import Annotated, Any

from cyclopts import Group, Parameter

from polyrail.cli.bench.cells import cell
from polyrail.cli.bench.client import Client, ServerError, Timing
from polyrail.cli.bench.traffic import PERCENTILES, Traffic, drive, figures
from polyrail.cli.flags import INTEGER, INTEGERS, Switch, require_positive
from polyrail.cli.terminal import progress, show_json, show_table
from polyrail.errors import OptionError

logger = logging.getLogger(__name__)

WORDS = (
    "time year people way day man thing life child world school state family group country "
    "problem hand part place case week company system work night point home water room area "
    "money story fact month book eye job word side kind head house friend power hour game line"
)
"""Prompts are made of these words, each of which is one token in common vocabularies."""
FEWEST_REQUESTS, REQUESTS_A_CLIENT = 32, 4
COLUMNS = {
    "concurrency": "clients",
    "input_len": "in",
    "output_len": "out",
    "failed": "failed",
    "requests_per_s": "req/s",
    "output_tokens_per_s": "output\ntok/s",
}
SPREADS = {"ttft_ms": "TTFT", "itl_ms": "ITL", "tpot_ms": "TPOT", "latency_ms": "latency"}


@Parameter(name="*", group=Group("A server", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class Remote:
    url: str | None = None
    """Measure the OpenAI-compatible server at this address, and load no model."""
    concurrency: Annotated[Sequence[int], INTEGERS, Parameter(show_default=False)] = ()
    """The most requests in flight at once. The default is 1, or no limit with --rate."""
    rate: float | None = None
    """Send this many requests per second, at random (Poisson) arrival times."""
    num_requests: Annotated[int | None, INTEGER] = None
    """How many requests to send. The default is 32, or 4 times --concurrency if that is more."""
    chat: Switch = False
    """Send chat completions, not plain ones."""
    api_key: str | None = field(default=None, repr=False)
    """The server's API key. The default is $POLYRAIL_API_KEY."""
    timeout: float = 300
    """A request fails once the server has sent nothing for this many seconds."""


def bench_server(
    remote: Remote, model: str | None, lengths: Sequence[tuple[int, int]], json: bool
) -> None:
    require_positive("--concurrency", *remote.concurrency)
    require_positive("--num-requests", remote.num_requests)
    for flag, value in ("--rate", remote.rate), ("--timeout", remote.timeout):
        if value is not None and not 1e-6 < value < 1e6:
            raise OptionError(f"{flag} must be above 0 and below a million, not {value:g}.")
    key = remote.api_key or os.environ.get("POLYRAIL_API_KEY")
    client = Client(remote.url or "", key, remote.timeout)
    sender = Sender(client, model or client.only_model(), remote.chat or client.names_chat)

    clients: Sequence[int | None] = remote.concurrency or [None if remote.rate else 1]
    setting = {"url": client.url + sender.route, "model": sender.model}
    records, errors = [], []
    try:
        for at_once, (input_len, output_len) in product(dict.fromkeys(clients), lengths):
            usual = max(FEWEST_REQUESTS, REQUESTS_A_CLIENT * (at_once or 0))
            count = remote.num_requests or usual
            traffic = Traffic(at_once, remote.rate, input_len, output_len, count)
            sender.warm_up(traffic)
            with progress("Requests", count) as advance:
                outcomes, seconds = drive(traffic, partial(sender.send, traffic, advance))
            records.append(setting | asdict(traffic) | figures(outcomes, seconds))
            errors += [one for one in outcomes if isinstance(one, ServerError)]
            if any(isinstance(one, Timing) and not one.usage for one in outcomes):
                logger.warning("The server reports no usage, so each chunk counts as a token.")
    finally:  # After Ctrl-C, still report the runs that were finished.
        if records:
            _report(records, json)
    if errors:
        raise ServerError(f"{len(errors)} of the requests failed. The first: {errors[0]}")


class Sender:
    def __init__(self, client: Client, model: str, chat: bool) -> None:
        self._client, self.model, self._chat = client, model, chat
        self.route = "/chat/completions" if chat else "/completions"
        self._optional = {"ignore_eos": True, "stream_options": {"include_usage": True}}

    def warm_up(self, traffic: Traffic) -> None:
        """Sends a warm-up request, and drops the optional fields that this server refuses."""
        dropped = []
        while True:
            try:
                self.send(traffic, lambda: None, time.perf_counter())
                break
            except ServerError as error:
                if error.status not in (400, 422) or not self._optional:
                    raise
                dropped.append(next(iter(self._optional)))
                del self._optional[dropped[-1]]
        if "ignore_eos" in dropped:
            logger.warning("The server refuses ignore_eos, so outputs may end early.")

    def send(self, traffic: Traffic, done: Callable[[], None], due: float) -> Timing:
        # The prompt is not seeded, so that it misses the prefix cache even after an earlier run.
        text = " ".join(random.choices(WORDS.split(), k=traffic.input_len))
        body: dict[str, Any] = {"model": self.model, "max_tokens": traffic.output_len}
        body |= (
            {"messages": [{"role": "user", "content": text}]} if self._chat else {"prompt": text}
        )
        body |= {"temperature": 0, "stream": True, **self._optional}
        try:
            return self._client.stream(self.route, body, due)
        finally:
            done()


def _report(records: list[dict[str, Any]], json: bool) -> None:
    if json:
        for record in records:
            show_json(record)
        return
    rows = [
        [cell(record[name] if rank == PERCENTILES[0] else "") for name in COLUMNS]
        + [f"p{rank}"]
        + [cell(record[name] and record[name][f"p{rank}"]) for name in SPREADS]
        for record in records
        for rank in PERCENTILES
    ]
    title = "{model} at {url}" + (", {rate:g} arrivals a second" if records[0]["rate"] else "")
    headers = [*COLUMNS.values(), "", *(f"{name}\nms" for name in SPREADS.values())]
    show_table(title.format_map(records[0]), headers, rows, numeric=True)
