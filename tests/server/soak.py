"""Many clients at once, of which a fifth hang up and a tenth send nonsense."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress

import httpx

from tests.server.servers import client_of, events_of, named_events_of

SMALL_CACHE = ("--num-blocks", 20, "--block-size", 16)
TEXTS = ["The sky is", "Once upon a time there was a", "def add(a, b):", "鲸鱼 🐳", "1, 2, 3,"]
SETTINGS = [
    {"temperature": 0},
    {"top_p": 0.9, "n": 2},
    {"top_k": 20, "repetition_penalty": 1.2, "stop": [".", "\n\n"]},
    {"num_beams": 2},
    {"temperature": 0.7, "frequency_penalty": 0.5},
]
CONSTRAINTS = [{}, {"regex": "[A-Z][a-z ]+"}, {"bad_words": ["the"]}, {"choices": ["Yes", "No"]}]
MALFORMED = [
    b'{"prompt": "Hello"',
    b"\xff\xfe\xfd",
    b"[" * 5000,
    b'{"prompt": ""}',
    b'{"prompt": [[]], "stream": true}',
    b'{"prompt": [99999999]}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": "Hello", "temperature": NaN}',
    b'{"prompt": "Hello", "max_tokens": "many"}',
    b'{"prompt": "Hello", "n": 100000}',
    b'{"prompt": "%s", "stream": true}' % (b"far too long " * 200),
]


def some_requests(count, draw):
    for seed in range(count):
        text = draw.choice(TEXTS)
        body = SETTINGS[seed % len(SETTINGS)] | {"seed": seed, "max_tokens": draw.randint(2, 12)}
        if seed % 4 == 3:
            path, key = [("/v1/responses", "input"), ("/v1/messages", "messages")][seed // 4 % 2]
            extra = CONSTRAINTS[seed // 8 % len(CONSTRAINTS)] if "num_beams" not in body else {}
            yield path, body | extra | {key: [{"role": "user", "content": text}], "n": 1}
        elif seed % 3 == 0:
            turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
            yield "/v1/chat/completions", body | {"messages": turns, "logprobs": True}
        else:
            prompt = [text, [5, 6, 7], [text, "Hello"]][seed // 3 % 3]
            yield "/v1/completions", body | {"prompt": prompt, "logprobs": 1, "echo": seed % 4 == 0}


def blocks_gist(response):
    """The text, and the number of tokens, of a Responses or an Anthropic answer."""
    if response.headers["content-type"] == "application/json":
        whole = response.json()
        parts = whole.get("content") or [
            p for item in whole.get("output", ()) for p in item["content"]
        ]
        return "".join(part["text"] for part in parts), whole["usage"]["output_tokens"]
    events = named_events_of(response)
    deltas = [one["delta"] for one in events if "delta" in one]
    text = "".join(one if isinstance(one, str) else one.get("text", "") for one in deltas)
    return text, (events[-1].get("response") or events[-2])["usage"]["output_tokens"]


def gist(response):
    """Each choice's text, log-probabilities and reason to finish, streamed or not."""
    assert response.status_code == 200, response.text
    if not response.url.path.endswith("completions"):
        return blocks_gist(response)
    if response.headers["content-type"] == "application/json":
        parts = [response.json()]
    else:
        *parts, last = events_of(response)
        assert last == "[DONE]"
    found = {}
    for choice in (choice for part in parts for choice in part["choices"]):
        text, scores, _ = found.get(choice["index"], ("", [], None))
        if message := choice.get("message", choice.get("delta")):
            text += message.get("content", "")
        logprobs = choice["logprobs"] or {"content": []}
        scores += logprobs.get("token_logprobs") or [one["logprob"] for one in logprobs["content"]]
        found[choice["index"]] = text + choice.get("text", ""), scores, choice["finish_reason"]
    return found


class Soak:
    def __init__(self, served, kinds):
        self._served, self._draw = served, random.Random(0)
        requests = list(some_requests(kinds, self._draw))
        self._solo = [
            (path, body, gist(served.http.post(path, json=body))) for path, body in requests
        ]
        self.done = Counter()

    def run(self, requests, clients):
        """Returns the metrics, once every block is back."""
        acts = [self._hang_up] * 2 + [self._talk_nonsense] + [self._ask] * 7
        plan = [*acts * (requests // len(acts)), self._overfill_the_cache]
        self._draw.shuffle(plan)

        async def client(seed):
            draw = random.Random(seed)
            async with httpx.AsyncClient(**client_of(self._served.url)) as http:
                while plan:
                    act = plan.pop()
                    await act(http, draw)
                    self.done[act.__name__] += 1

        async def all_at_once():
            await asyncio.gather(*(client(self._draw.random()) for _ in range(clients)))

        asyncio.run(all_at_once())
        metrics = self._served.wait_until_idle()
        statuses = {name.split()[-1] for name in metrics if name.startswith("http_requests_total")}
        assert max(statuses) < "500"
        return metrics

    async def _ask(self, http, draw):
        path, body, solo = draw.choice(self._solo)
        response = await http.post(path, json=body | {"stream": draw.random() < 0.5})
        assert gist(response) == solo, json.dumps(body)

    async def _overfill_the_cache(self, http, draw):
        """The other clients cause preemptions only if their timing happens to be right.

        These prompts start together in one block each, and each grows to two. That is more blocks
        than SMALL_CACHE has, so some of them are preempted however fast the machine is.
        """
        prompts = [[token] * 12 for token in range(100, 116)]
        body = {"prompt": prompts, "max_tokens": 18, "ignore_eos": True}
        response = await http.post("/v1/completions", json=body)
        assert response.json()["usage"]["completion_tokens"] == 16 * 18

    async def _talk_nonsense(self, http, draw):
        content, headers = draw.choice(MALFORMED), {"content-type": "application/json"}
        path = draw.choice(["/v1/completions", "/v1/completions", "/v1/responses", "/v1/messages"])
        response = await http.post(path, content=content, headers=headers)
        assert (response.status_code, response.json()["error"]["type"]) == (
            400,
            "invalid_request_error",
        )

    async def _hang_up(self, http, draw):
        """After the first token, or at some moment that may find the request still queued."""
        text = draw.choice(TEXTS)
        path, body = draw.choice(
            [
                ("/v1/completions", {"prompt": text}),
                ("/v1/responses", {"input": text}),
                ("/v1/messages", {"messages": [{"role": "user", "content": text}]}),
            ]
        )
        body |= {"max_tokens": 200, "ignore_eos": True}
        streamed = draw.random() < 0.7
        patience = None if streamed and draw.random() < 0.5 else draw.uniform(0.01, 0.5)
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(patience),
                http.stream("POST", path, json=body | {"stream": streamed}) as reply,
            ):
                assert reply.status_code == 200
                async for _ in reply.aiter_raw():
                    break
