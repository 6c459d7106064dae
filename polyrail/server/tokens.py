"""The routes `/tokenize` and `/detokenize`."""

from polyrail.server.bodies import DetokenizeBody, TokenizeBody
from polyrail.server.chat import chat_of
from polyrail.server.errors import ApiError
from polyrail.server.json_writing import Json
from polyrail.server.service import Service


def tokenize(service: Service, body: TokenizeBody) -> Json:
    tokenizer = service.tokenizer
    if body.messages is not None and body.prompt is None:
        ids = tokenizer.encode_chat(chat_of(service, body, body.messages)).ids
    elif body.prompt is None or body.messages is not None:
        raise ApiError(400, "Give either prompt or messages.", "prompt")
    elif body.add_special_tokens is False:
        ids = tokenizer.encode_plain(body.prompt)
    else:
        ids = tokenizer.encode(body.prompt).ids
    return {"tokens": ids, "count": len(ids), "max_model_len": service.engine.max_length}


def detokenize(service: Service, body: DetokenizeBody) -> Json:
    size = service.engine.info.vocab_size
    if not all(0 <= token < size for token in body.tokens):
        raise ApiError(400, f"tokens must be in the vocabulary (0 to {size - 1}).", "tokens")
    return {"prompt": service.tokenizer.decode(body.tokens)}
