"""`/v1/embeddings` as OpenAI has it, and `/v1/rerank` as Cohere, Jina and vLLM have it."""

import base64
import math
from typing import Annotated, Any, Literal

from pydantic import Field

from polyrail.core.api.arguments import as_texts, prepare_each
from polyrail.core.requests.pooling import EmbeddingRequest, best_first
from polyrail.errors import RequestError
from polyrail.server.answer import Deltas, WholeAnswer, new_id
from polyrail.server.bodies import Body, Prompts, Strict, expecting
from polyrail.server.errors import ApiError
from polyrail.server.json_writing import Json, as_large_json
from polyrail.server.options import MAX_TEXTS, TEXTS_PER_OUTPUT
from polyrail.server.service import Service, check_client_is_there
from polyrail.text.truncation import Side

DEPTH_OF_RESULTS = 2
FOREIGN_FIELDS: dict[str, tuple[object, str]] = {
    "add_special_tokens": (True, "Send token ids to leave them out."),
    "normalize": (None, "The checkpoint's modules.json decides that."),
    "use_activation": (None, "The checkpoint decides that."),
    "raw_scores": (None, "The checkpoint decides that."),
    "embed_dtype": ("float32", "Embeddings are sent as float32."),
    "max_tokens_per_doc": (None, "Use truncate."),
    "max_chunks_per_doc": (None, "Split long documents before you send them."),
    "rank_fields": (None, "Send the text of each document."),
    "input_type": (None, "Use prompt_name."),
    "stream": (False, "This route does not stream."),
}
"""Other servers' fields that would change the result, each with its harmless value and advice."""
TIKTOKEN_HINT = (
    " The ids must be those of the model's own tokenizer. LangChain's OpenAIEmbeddings sends "
    "tiktoken's, unless it is given check_embedding_ctx_length=False."
)


class PoolingBody(Body):
    truncate: Annotated[Side | bool | None, expecting("left, right, true or false")] = None
    truncate_prompt_tokens: Literal[-1] | None = None
    truncation_side: Side | None = None

    @property
    def side_to_cut(self) -> Side | None:
        if isinstance(self.truncate, str):
            return self.truncate
        cuts = self.truncate or self.truncate_prompt_tokens
        return (self.truncation_side or "right") if cuts else None

    def refuse_foreign_fields(self) -> None:
        for name, (harmless, advice) in FOREIGN_FIELDS.items():
            if (self.model_extra or {}).get(name) not in (None, harmless):
                raise ApiError(400, f"Polyrail does not implement {name}. {advice}", name)


class EmbeddingsBody(PoolingBody):
    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    prompt_name: str | None = None

    @property
    def num_outputs(self) -> int:
        if (count := len(as_texts(self.input))) > MAX_TEXTS:
            message = f"input has {count:,} texts, and may have {MAX_TEXTS:,}. Send fewer."
            raise ApiError(400, message, "input")
        return math.ceil(count / TEXTS_PER_OUTPUT)


class Document(Strict):
    text: str


class RerankBody(PoolingBody):
    query: str
    documents: Annotated[
        list[Annotated[str | Document, expecting("a string, or an object with a text")]],
        Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True),
    ]
    top_n: Annotated[int, Field(ge=0)] | None = None
    """0 means all of them, as in vLLM."""
    return_documents: bool | None = None

    @property
    def num_outputs(self) -> int:
        return math.ceil(len(self.documents) / TEXTS_PER_OUTPUT)


class PoolingAnswer(WholeAnswer):
    def written(self, content: Json) -> bytearray:
        usage = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}
        return as_large_json(content | {"usage": usage}, DEPTH_OF_RESULTS)


class Embeddings(PoolingAnswer):
    def __init__(self, service: Service, body: EmbeddingsBody) -> None:
        body.refuse_foreign_fields()
        if service.adapter is not None:
            raise ApiError(
                400, "An adapter can only generate text. Ask for its base model.", "model"
            )
        self._engine, self._model, self._body = service.engine, service.model, body
        self._texts = prepare_each(self._prepare, as_texts(body.input), "Text")
        super().__init__(self._texts)

    def whole(self, deltas: Deltas) -> bytearray:
        data = (
            {"object": "embedding", "index": index, "embedding": self._encoded(request)}
            for index, request in enumerate(self._texts)
        )
        return self.written({"object": "list", "data": data, "model": self._model})

    def _prepare(self, text: Any) -> EmbeddingRequest:
        check_client_is_there()
        body = self._body
        try:
            return self._engine.prepare_embedding(
                text,
                prompt_name=body.prompt_name,
                dimensions=body.dimensions,
                truncate=body.side_to_cut,
            )
        except RequestError as error:
            if "outside the vocabulary" in str(error):
                raise RequestError(f"{error}{TIKTOKEN_HINT}") from None
            raise

    def _encoded(self, request: EmbeddingRequest) -> object:
        if self._body.encoding_format == "base64":
            return base64.b64encode(request.vector().astype("<f4").tobytes()).decode()
        return request.vector().tolist()


class Reranking(PoolingAnswer):
    def __init__(self, service: Service, body: RerankBody) -> None:
        body.refuse_foreign_fields()
        self._model, self._body = service.model, body
        self._texts = [one if isinstance(one, str) else one.text for one in body.documents]
        self._pairs = service.engine.prepare_rerank(
            body.query, self._texts, truncate=body.side_to_cut
        )
        super().__init__(self._pairs)

    def whole(self, deltas: Deltas) -> bytearray:
        results = []
        for output in best_first(self._pairs)[: self._body.top_n or None]:
            result: Json = {"index": output.index, "relevance_score": output.score}
            if self._body.return_documents is not False:
                result["document"] = {"text": self._texts[output.index]}
            results.append(result)
        return self.written({"id": new_id("rerank-"), "model": self._model, "results": results})
