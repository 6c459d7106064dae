"""Requests to embed a text or to score a document. Each ends with its prompt's last step."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polyrail.core.outputs import EmbeddingOutput, RerankOutput
from polyrail.core.requests.request import BaseRequest
from polyrail.core.scheduling.sequence import Sequence, SequenceGroup
from polyrail.errors import RequestError
from polyrail.models.prompt_inputs import PromptInputs
from polyrail.text.spec import Encoded

SMALLEST_NORM = 1e-12


class PoolingRequest(BaseRequest):
    def __init__(self, encoded: Encoded, inputs: PromptInputs, first_pooled: int = 0) -> None:
        """The tokens before the position `first_pooled` are left out of the pooling."""
        super().__init__(encoded, inputs)
        self.first_pooled = first_pooled
        self.groups = [SequenceGroup([Sequence(inputs.tokens)], inputs)]
        self.pooled: NDArray[np.float32] | None = None

    @property
    def finished(self) -> bool:
        return self.error is not None or self.pooled is not None

    def finish(self, pooled: list[float]) -> None:
        self.pooled = np.array(pooled, np.float32)
        if not np.isfinite(self.pooled).all():
            self.error = RequestError("The model's output is not finite. Try dtype float32.")

    def result(self) -> Any:
        return self._values()

    def _values(self) -> NDArray[np.float32]:
        self._check_succeeded()
        assert self.pooled is not None
        return self.pooled


class EmbeddingRequest(PoolingRequest):
    dimensions: int | None = None
    normalizes = False

    def vector(self) -> NDArray[np.float32]:
        """A vector that has been cut short is normalised afterwards, as in OpenAI's API."""
        vector = self._values()[: self.dimensions]
        if not self.normalizes:
            return vector
        return vector / np.float32(max(math.hypot(*vector.tolist()), SMALLEST_NORM))

    def result(self) -> EmbeddingOutput:
        return EmbeddingOutput(
            embedding=self.vector().tolist(),
            prompt_token_ids=self.prompt_token_ids,
            truncated=self.encoded.truncated,
        )


class RerankRequest(PoolingRequest):
    index = 0
    applies_sigmoid = False

    @property
    def logit(self) -> float:
        return float(self._values()[0])

    def result(self) -> RerankOutput:
        return RerankOutput(
            index=self.index,
            score=_sigmoid(self.logit) if self.applies_sigmoid else self.logit,
            prompt_token_ids=self.prompt_token_ids,
            truncated=self.encoded.truncated,
        )


def best_first(requests: list[RerankRequest]) -> list[RerankOutput]:
    """Sorts by logit, since a sigmoid can round two high scores to the same value."""
    return [request.result() for request in sorted(requests, key=lambda one: -one.logit)]


def _sigmoid(x: float) -> float:
    return math.exp(min(x, 0)) / (1 + math.exp(-abs(x)))
