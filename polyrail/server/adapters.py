"""Loads and unloads LoRA adapters while serving, by vLLM's routes."""

from polyrail.errors import ModelError, OptionError
from polyrail.server.bodies import Body
from polyrail.server.errors import ApiError
from polyrail.server.json_writing import Json
from polyrail.server.state import ServerState


class UnloadAdapterBody(Body):
    lora_name: str


class LoadAdapterBody(UnloadAdapterBody):
    """With several models, `model` names the one that the adapter is for."""

    lora_path: str


async def load_adapter(state: ServerState, body: LoadAdapterBody) -> Json:
    _check_allowed(state)
    service, name = state.find(body.model), body.lora_name
    async with state.adapter_lock:
        if name in state.by_name():
            raise ApiError(400, f"{name!r:.100} already names a model or an adapter.", "lora_name")
        try:
            await service.engine.load_lora(name, body.lora_path)
        except (ModelError, OptionError) as error:
            raise ApiError(400, str(error), "lora_path") from None
    return {"id": name, "object": "model", "parent": service.names[0]}


async def unload_adapter(state: ServerState, body: UnloadAdapterBody) -> Json:
    _check_allowed(state)
    await state.find(body.lora_name).engine.unload_lora(body.lora_name)
    return {"id": body.lora_name, "object": "model", "deleted": True}


def _check_allowed(state: ServerState) -> None:
    if not state.options.allow_lora_loading:
        raise ApiError(403, "Start the server with --allow-lora-loading to change its adapters.")
