"""The interface of a source of draft tokens. A wrong draft costs time, and changes no output."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch import Tensor

from polyrail.core.execution.records import ModelInput
from polyrail.core.sampling.state import SamplingState
from polyrail.core.scheduling.sequence import ScheduledStep, SequenceGroup
from polyrail.ops import NO_TOKEN
from polyrail.text.spec import Encoded


@dataclass(eq=False)
class Draft:
    """The tokens that are proposed to follow one sequence."""

    group: SequenceGroup
    state: SamplingState
    prompt: Encoded
    max_tokens: int = 0
    """The sequence has KV slots for this many."""
    tokens: list[int] = field(default_factory=list)

    def add(self, token: int) -> bool:
        """Returns whether more may follow. A stop token is left out, since nothing follows it."""
        if token == NO_TOKEN or token in self.state.params.stop_ids:
            return False
        self.tokens.append(token)
        return len(self.tokens) < self.max_tokens


class Drafter(ABC):
    @abstractmethod
    def offer(self, draft: Draft, wanted: int) -> int:
        """How many of the wanted tokens it could propose."""

    @abstractmethod
    def propose(self, drafts: list[Draft]) -> None:
        """Adds tokens to drafts that it has made offers for."""

    def observe(self, step: ScheduledStep, model_input: ModelInput, hidden: Tensor) -> None:  # noqa: B027
        """Is shown each step's final hidden states, once the sequences have the step's tokens."""
