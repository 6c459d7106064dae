"""The messages between rank 0 and another data-parallel replica, and that replica's main loop.

Rank 0 tokenises a request and keeps a copy. The copy is never scheduled: it is given the tokens
that the other replica samples.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from polyrail.core.distributed.link import Link
from polyrail.core.engine.loop import EngineLoop
from polyrail.core.execution.adapters import MESSAGE_START, AdapterChange
from polyrail.core.execution.weight_update import WeightUpdate
from polyrail.core.params import SamplingParams
from polyrail.core.requests.builder import Prompt
from polyrail.core.requests.pooling import PoolingRequest
from polyrail.core.requests.request import BaseRequest, Request
from polyrail.errors import DeviceError, RequestError
from polyrail.models.images import spans_as_json, spans_from_json
from polyrail.text.chat import Chat
from polyrail.text.spec import Encoded

Update = dict[str, Any]
"""What has become of a request since its last update."""


def serialize_request(request: Request, prompt: Prompt, params: SamplingParams) -> str:
    """The prompt goes as token ids, since JSON could change what a chat template is given."""
    serialized = {"encoded": _as_json(request.encoded), "params": _fields(SamplingParams, params)}
    if adapter_id := request.inputs.adapter_id:  # Its name may be another's by the time it runs.
        serialized["params"]["lora"] = str(adapter_id)
    if isinstance(prompt, Chat):  # its tools constrain the reply
        serialized["chat"] = _fields(Chat, prompt) | {"messages": [], "template_kwargs": None}
    try:
        return json.dumps(serialized, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"With dp, tools must hold only what JSON can ({error}).") from None


def serialize_pooling(request: PoolingRequest) -> str:
    return json.dumps({"encoded": _as_json(request.encoded), "first_pooled": request.first_pooled})


def serve_replica(loop: EngineLoop, link: Link) -> None:
    """Runs rank 0's requests, until the link ends. A report follows each step."""
    # Both are weak: the loop holds a request for as long as it is unfinished.
    requests: WeakValueDictionary[int, BaseRequest] = WeakValueDictionary()
    request_ids: WeakKeyDictionary[BaseRequest, int] = WeakKeyDictionary()
    while True:
        updates: list[Update] = []
        for message in _messages(link, wait=not loop.busy):
            if message.startswith(MESSAGE_START):
                _change_adapters(loop, AdapterChange.from_bytes(message))
                continue
            if message.startswith(WeightUpdate.MESSAGE_START):
                loop.update_weights(WeightUpdate.from_bytes(message))
                continue
            request_id, serialized = json.loads(message)
            if serialized is None:
                if aborted := requests.get(request_id):
                    loop.abort(aborted)
                continue
            try:
                request = _prepare(loop, serialized)
            except RequestError as error:
                updates.append({"id": request_id, "error": str(error)})
            else:
                requests[request_id], request_ids[request] = request, request_id
                loop.submit(request)
        updates += [{"id": request_ids[one]} | _take_update(one) for one in loop.step()]
        link.send(json.dumps({"updates": updates, "stats": vars(loop.stats())}).encode())


def apply_update(request: BaseRequest, update: Update) -> None:
    if "error" in update:
        request.error = (DeviceError if update.get("is_device") else RequestError)(update["error"])
        return
    request.num_cached_tokens, request.queue_seconds = update["cached"], update["queued"]
    if isinstance(request, PoolingRequest):
        request.finish(update["pooled"])
        return
    assert isinstance(request, Request)
    if "prompt_logprobs" in update:
        request.prompt_logprobs = update["prompt_logprobs"]
        if (best := update["prompt_top_logprobs"]) is not None:
            request.prompt_top_logprobs = [None, *map(_by_id, best[1:])]
    if update["deltas"]:
        request.search = None  # a beam search gives no delta until it is over
        del request.choices[update["outputs"] :]
    for delta in update["deltas"]:
        choice = request.choices[delta["index"]]
        choice.score = delta["score"]
        choice.token_logprobs += delta["token_logprobs"] or ()
        choice.top_logprobs += map(_by_id, delta["top_logprobs"] or ())
        for token in delta["token_ids"]:
            choice.append(token)


def _messages(link: Link, wait: bool) -> list[bytes]:
    messages = [link.receive()] if wait else []
    while link.has_message():
        messages.append(link.receive())
    return messages


def _change_adapters(loop: EngineLoop, change: AdapterChange) -> None:
    """On this replica an adapter's name is its id."""
    if change.updates:
        loop.adapters.add(str(change.adapter_id), change, loop.change_adapters)
    else:
        loop.adapters.remove(str(change.adapter_id))


def _prepare(loop: EngineLoop, serialized: dict[str, Any]) -> BaseRequest:
    sent = serialized["encoded"]
    encoded = Encoded(**sent | {"images": spans_from_json(sent["images"])})
    if "first_pooled" in serialized and (pooling := loop.tasks.pooling):
        return PoolingRequest(encoded, pooling.layout(encoded), serialized["first_pooled"])
    prompt = Chat(**serialized["chat"]) if "chat" in serialized else encoded.ids
    params = SamplingParams(**serialized["params"])
    return loop.tasks.generation_builder().build(prompt, params, encoded)


def _take_update(request: BaseRequest) -> Update:
    if request.error is not None:
        return {"error": str(request.error), "is_device": isinstance(request.error, DeviceError)}
    update: Update = {"cached": request.num_cached_tokens, "queued": request.queue_seconds}
    if isinstance(request, PoolingRequest):
        return update | {"pooled": request.result().tolist()}
    assert isinstance(request, Request)
    deltas = request.take_deltas()
    update |= {"deltas": list(map(vars, deltas)), "outputs": len(request.choices)}
    if deltas and request.prompt_logprobs:  # they are complete by now, and are sent only once
        update["prompt_logprobs"], request.prompt_logprobs = request.prompt_logprobs, None
        update["prompt_top_logprobs"] = request.prompt_top_logprobs
    return update


def _as_json(encoded: Encoded) -> dict[str, Any]:
    return vars(encoded) | {"images": spans_as_json(encoded.images)}


def _by_id(values: dict[str, float]) -> dict[int, float]:
    return {int(token): value for token, value in values.items()}


def _fields(kind: Any, record: object) -> dict[str, Any]:
    """Leaves out any fields that a subclass adds."""
    return {field.name: getattr(record, field.name) for field in fields(kind)}


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping | Sequence):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"these have a {type(value).__name__}")
