"""Keeps recent responses in memory, so that a later request can continue from one."""

import json
import threading
from collections import OrderedDict
from typing import NamedTuple

from polyrail.server.errors import ApiError
from polyrail.server.json_writing import Json, as_json

OVERHEAD_BYTES = 1000


class Stored(NamedTuple):
    """The contents are JSON, which is compact and whose size is known."""

    response: bytes
    items: bytes
    """The whole conversation, so that it outlives the responses before it."""
    item_ids: list[str]

    @property
    def num_bytes(self) -> int:
        return len(self.response) + len(self.items) + OVERHEAD_BYTES


class ResponseStore:
    """The least recently used response is dropped first. Any thread may use the store."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self.num_bytes = max_bytes, 0
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._owners: dict[str, str] = {}
        """The response that each output item belongs to."""
        self._lock = threading.RLock()

    def add(self, response: Json, items: bytes) -> None:
        stored = Stored(as_json(response), items, [item["id"] for item in response["output"]])
        if stored.num_bytes > self._max_bytes:
            return
        with self._lock:
            self._stored[response["id"]] = stored
            self._owners |= dict.fromkeys(stored.item_ids, str(response["id"]))
            self.num_bytes += stored.num_bytes
            while self.num_bytes > self._max_bytes:
                self.delete(next(iter(self._stored)))

    def get(self, response_id: str, param: str | None = None) -> Stored:
        with self._lock:
            if response_id not in self._stored:
                raise _not_found(response_id, param)
            self._stored.move_to_end(response_id)
            return self._stored[response_id]

    def conversation(self, response_id: str) -> list[Json]:
        """Return the items that a response was given, and those that it added."""
        stored = self.get(response_id, "previous_response_id")
        return [*json.loads(stored.items), *json.loads(stored.response)["output"]]

    def item(self, item_id: str) -> Json:
        stored = self.get(self._owners.get(item_id, item_id), "input")
        if item_id not in stored.item_ids:
            raise _not_found(item_id, "input")
        found: Json = json.loads(stored.response)["output"][stored.item_ids.index(item_id)]
        return found

    def delete(self, response_id: str) -> None:
        with self._lock:
            stored = self.get(response_id)
            del self._stored[response_id]
            self.num_bytes -= stored.num_bytes
            for item_id in stored.item_ids:
                del self._owners[item_id]


def _not_found(id_: str, param: str | None) -> ApiError:
    message = (
        f"{id_!r:.100} is not stored here. It may have been dropped to make room "
        "(--response-store-bytes), or be another server's. Send the whole conversation."
    )
    if param == "previous_response_id":
        return ApiError(400, message, param, "previous_response_not_found")
    return ApiError(404, message, param)
