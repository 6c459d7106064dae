"""Which tasks a loaded model can do, with the builder of each one's requests."""

from dataclasses import dataclass

from polyrail.core.outputs import Task
from polyrail.core.requests.builder import RequestBuilder
from polyrail.core.requests.pooling_builder import PoolingBuilder
from polyrail.errors import RequestError

ACTIONS: dict[Task, str] = {
    "generate": "generate text",
    "embed": "embed texts",
    "rerank": "rerank documents",
}


@dataclass(frozen=True)
class Tasks:
    generation: RequestBuilder | None
    pooling: PoolingBuilder | None
    why_no_pooling: str

    @property
    def names(self) -> tuple[Task, ...]:
        names: list[Task] = ["generate"] if self.generation else []
        return (*names, self.pooling.config.task) if self.pooling else tuple(names)

    def generation_builder(self) -> RequestBuilder:
        if self.generation is None:
            raise self.refusal("generate")
        return self.generation

    def pooling_builder(self, task: Task) -> PoolingBuilder:
        if self.pooling is None or self.pooling.config.task != task:
            raise self.refusal(task)
        return self.pooling

    def refusal(self, task: Task) -> RequestError:
        cause = f": {self.why_no_pooling}" if task == "embed" and self.pooling is None else ""
        able = " and ".join(ACTIONS[name] for name in self.names)
        return RequestError(f"This model cannot {ACTIONS[task]}{cause}. It can only {able}.")
