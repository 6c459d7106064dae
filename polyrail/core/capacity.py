"""How long a request may be: the context, the cache and the batch each set a limit."""

from dataclasses import dataclass
from math import ceil

from polyrail.errors import RequestError
from polyrail.models.prompt_inputs import PromptInputs

MORE_CACHE = "raise kv_cache_memory or num_blocks"


@dataclass(frozen=True)
class Capacity:
    context_length: int
    blocks: int
    block_size: int
    rows: int
    """The most sequences that can get a token in one step."""
    encodes: bool
    """Whether a prompt is an encoder's source, with blocks and a context of its own."""

    @property
    def max_length(self) -> int:
        return min(self.context_length, self.blocks * self.block_size)

    def room(self, layout: PromptInputs, beams: int = 1) -> int:
        """The tokens that each beam can gain, even if they share only the prompt's full blocks."""
        size, prompt = self.block_size, len(layout.tokens)
        shared = prompt // size
        each = (self.blocks - ceil(len(layout.source) / size) - shared) // beams
        return min(self.context_length, (shared + each) * size) - prompt

    def widest(self, layout: PromptInputs, output: int) -> int:
        """The most draws that can run together to so long an output."""
        size, prompt = self.block_size, len(layout.tokens)
        shared = (prompt - 1) // size  # each runs the prompt's last token itself
        left = self.blocks - ceil(len(layout.source) / size) - shared
        return min(self.rows, left // (ceil((prompt + output) / size) - shared))

    def longest_prompt(self, output: int, beams: int = 1) -> int:
        """That is sure to leave room for so long an output."""
        size = self.block_size
        if self.encodes:
            own = beams * ceil(min(1 + output, self.context_length) / size)
            return min(self.context_length, (self.blocks - own) * size)
        others = (beams - 1) * ceil((size - 1 + output) / size)
        return min(self.context_length, (self.blocks - others) * size) - output

    def cut(self, length: int, output: int | None, beams: int) -> int:
        """What `truncate` leaves of a prompt."""
        if output is not None and (longest := self.longest_prompt(output, beams)) > 0:
            return min(length, longest)
        longest = self.longest_prompt(1, beams)
        if length <= longest or longest < 1:
            return length
        if self.encodes:
            return min(longest, self.blocks * self.block_size * 3 // 4)
        return (longest + 1) * 3 // 4

    def check_prompt(self, length: int) -> None:
        longest = self.longest_prompt(1)
        if length <= longest:
            return
        limit, cure = "the context (max_model_len)", ""
        holds = f"{self.max_length}, the output included"
        if longest < self.context_length - (not self.encodes):
            limit, cure = "the KV cache", f", or {MORE_CACHE}"
        if self.encodes:
            holds = f"a source of {max(longest, 0)}"
        raise RequestError(
            f"The prompt is too long: it has {length} tokens, and {limit} holds {holds}. "
            f"Shorten it or set truncate{cure}."
        )

    def output_length(self, layout: PromptInputs, wanted: int | None) -> int:
        """The cache has no say in it, or its size would change answers."""
        left = self.context_length - len(layout.tokens)
        return min(wanted or left, left)

    def check_beams(self, layout: PromptInputs, beams: int, wanted: int | None) -> None:
        if beams > self.rows:
            raise RequestError(
                f"num_beams is {beams}, and a step runs at most {self.rows} sequences. "
                "Lower num_beams, or raise max_batch_size and max_batch_tokens."
            )
        room, needed = self.room(layout, beams), self.output_length(layout, wanted or 1)
        if room < needed:
            raise RequestError(
                f"The KV cache cannot hold {beams} beams of {needed} tokens after this prompt: it "
                f"has room for {max(room, 0)} each. Lower num_beams or max_tokens, or {MORE_CACHE}."
            )
