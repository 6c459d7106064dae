"""How long a request may be: the context, the cache and the batch each set a limit."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from polyrail.core.scheduling.cache_config import KVCacheConfig
from polyrail.errors import RequestError
from polyrail.models.prompt_inputs import PromptInputs

MORE_CACHE = "raise kv_cache_memory or num_blocks"


@dataclass(frozen=True)
class Capacity:
    context_length: int
    cache: KVCacheConfig
    max_num_seqs: int
    """The most sequences that can get a token in one step."""
    encodes: bool
    """Whether a prompt is an encoder's source, with blocks and a context of its own."""

    @cached_property
    def max_length(self) -> int:
        return self._most(self.context_length, self.cache.blocks_needed)

    def max_output(self, prompt: PromptInputs, beams: int = 1) -> int:
        """The tokens that each beam can gain, even if they share only the prompt's full blocks."""
        length, source, needed = len(prompt.tokens), len(prompt.source), self.cache.blocks_needed
        most = self.context_length - length
        return self._most(most, lambda output: needed(length + output, beams, length, source))

    def max_parallel(self, prompt: PromptInputs, output: int) -> int:
        """The most samples of `output` tokens each that can run together."""
        length, source, needed = len(prompt.tokens), len(prompt.source), self.cache.blocks_needed
        shared = length - 1  # each runs the prompt's last token itself
        return self._most(self.max_num_seqs, lambda n: needed(length + output, n, shared, source))

    def longest_prompt(self, output: int, beams: int = 1) -> int:
        """The longest prompt that is sure to leave room for `output` tokens in each beam."""
        context, needed = self.context_length, self.cache.blocks_needed
        if self.encodes:
            decoded = min(1 + output, context)
            return self._most(context, lambda source: needed(decoded, beams, source=source))
        # At worst, each further beam copies a block that the prompt has all but filled.
        others = (beams - 1) * needed(self.cache.block_size - 1 + output)
        return self._most(context - output, lambda length: needed(length + output) + others)

    def _most(self, limit: int, blocks_needed: Callable[[int], int]) -> int:
        """The largest number up to `limit` whose blocks fit the cache, or 0 if none do."""
        if limit > 0 and blocks_needed(limit) <= self.cache.num_blocks:
            return limit
        return bisect_left(range(1, limit), self.cache.num_blocks + 1, key=blocks_needed)

    def truncated_length(self, length: int, output: int | None, beams: int) -> int:
        """What `truncate` leaves of a prompt. An output of no set length is left a quarter."""
        if output is not None and (longest := self.longest_prompt(output, beams)) > 0:
            return min(length, longest)
        longest = self.longest_prompt(1, beams)
        if length <= longest or longest < 1:
            return length
        if self.encodes:
            return min(longest, self.cache.num_blocks * self.cache.block_size * 3 // 4)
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
            holds = f"a source of {longest}"
        raise RequestError(
            f"The prompt is too long: it has {length} tokens, and {limit} holds {holds}. "
            f"Shorten it or set truncate{cure}."
        )

    def output_length(self, prompt: PromptInputs, wanted: int | None) -> int:
        """Only the context caps an output. If the cache did too, its size would change answers."""
        left = self.context_length - len(prompt.tokens)
        return min(wanted or left, left)

    def check_beams(self, prompt: PromptInputs, beams: int, wanted: int | None) -> None:
        if beams > self.max_num_seqs:
            raise RequestError(
                f"num_beams is {beams}, and a step runs at most {self.max_num_seqs} sequences. "
                "Lower num_beams, or raise max_batch_size and max_batch_tokens."
            )
        room, needed = self.max_output(prompt, beams), self.output_length(prompt, wanted or 1)
        if room < needed:
            raise RequestError(
                f"The KV cache cannot hold {beams} beams of {needed} tokens after this prompt: it "
                f"has room for {room} each. Lower num_beams or max_tokens, or {MORE_CACHE}."
            )
