"""The engine that samples a run's answers, in the trainer's own process."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from polyrail import Engine, Output, SamplingParams, ops
from polyrail.core.execution.adapters import AdapterChange
from polyrail.core.execution.weight_update import WeightUpdate
from polyrail.models.loading.adapter import LayerUpdate
from polyrail.train.data.examples import Ids
from polyrail.train.lora import pair_names
from polyrail.train.parallel_context import ParallelContext
from polyrail.train.serving_kernels import ServingKernels
from polyrail.train.settings import Settings

ADAPTER = "policy"
CACHE_SHARE = 1 / 8
"""Of the device's free memory. The rest is the trainer's."""
UNFILTERED = SamplingParams(
    top_k=0,
    top_p=1,
    min_p=0,
    repetition_penalty=1,
    no_repeat_ngram_size=0,
    min_tokens=0,
    num_beams=1,
    logprobs=0,
)
"""A checkpoint's own defaults would make the samples come from another policy than is trained."""


class Sampler(Engine):
    """Every rank has a whole model to sample with, however the trained one is sharded."""

    def __init__(
        self, settings: Settings, ranks: ParallelContext, dtype: torch.dtype, max_length: int
    ) -> None:
        card = ranks.torch_device.index
        super().__init__(
            settings.model,
            hub=settings.hub,
            model_impl="native",
            device=ranks.device.name,
            device_ids=() if card is None else (card,),
            threads=torch.get_num_threads(),
            dtype=ops.dtype_name(dtype),
            max_model_len=max_length,
            max_images=0,
            kv_cache_memory=int(ranks.device.free_memory() * CACHE_SHARE / ranks.world_size),
            lora_memory=ranks.device.free_memory(),
        )
        self._settings, self._num_updates = settings, 0
        self._runner = self._loop.executor.runner
        self.kernels = ServingKernels(self._runner.model, self._runner.registry)

    def sample(
        self, prompts: Sequence[Ids], seeds: Sequence[int], count: int, temperature: float
    ) -> list[list[Output]]:
        """The answers to one prompt share its KV cache."""
        usual = replace(
            UNFILTERED,
            n=count,
            temperature=temperature,
            max_tokens=self._settings.max_tokens,
            lora=ADAPTER if self.loras else None,
        )
        params = [replace(usual, seed=seed) for seed in seeds]
        results = self.generate([prompt.tolist() for prompt in prompts], params) if prompts else []
        return [result.outputs for result in results]

    def receive(self, trained: Mapping[str, Tensor]) -> None:
        """Takes the trainer's weights, or its adapter's, by their names in a checkpoint."""
        if not self._settings.lora_rank:
            with self._locked():
                self._loop.update_weights(WeightUpdate(trained))
            return
        # A new id keeps the prefixes that were cached under the last one from being found.
        self._num_updates += 1
        change = AdapterChange(self._num_updates, self._layer_updates(trained))
        with self._locked():
            if self.loras:
                self._remove_adapter(ADAPTER)
            self._add_adapter(ADAPTER, change)
        self.kernels.adapter_slot = self._runner.adapters.slot_of[change.adapter_id]

    def close(self) -> None:
        vars(self).pop("_runner", None)
        super().close()

    def _layer_updates(self, trained: Mapping[str, Tensor]) -> dict[str, LayerUpdate]:
        scale, dtype = self._settings.alpha / self._settings.lora_rank, self._runner.dtype
        updates = {}
        for name, parts in self._runner.parameter_map.parts.items():
            factors = {
                at: (trained[a].to(dtype), (trained[b] * scale).to(dtype))
                for at, (a, b) in enumerate(map(pair_names, parts))
                if a in trained
            }
            if factors:
                heights = [part.shape[0] for part in parts]
                updates[name.removesuffix(".weight")] = LayerUpdate(heights, factors)
        return updates
