"""A multi-token prediction (MTP) head: one more block, which drafts the token after the next."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from polyrail.models.batch import Batch
from polyrail.models.config import Config
from polyrail.models.decoder import Annotations, BlockArguments, BlockState, Decoder
from polyrail.models.families.llama import Llama
from polyrail.models.layers.basic import Concat, Linear
from polyrail.models.prompt_inputs import PromptInputs
from polyrail.models.weight_names import Stored, as_tuple


class MtpHead(Decoder):
    """Its batch has each position's next token, and is `handed` the position's hidden state."""

    def __init__(self, model: Llama, config: Config, block: str, own: Mapping[str, str]) -> None:
        """`block` starts the stored names of its block, and `own` names its other layers."""
        super().__init__(config, model.width, head_bias=model.head.bias is not None)
        self.context_length, self.rotary = model.context_length, model.make_rotary(config)
        self.embedding_norm, self.hidden_norm = model.make_norm(), model.make_norm()
        self.concat, self.merge = Concat(), Linear(2 * model.width, [model.width], bias=False)
        self.blocks = nn.ModuleList([model.make_block(config, config.size("num_hidden_layers"))])
        self.norm = model.make_norm()

        def moved(names: Mapping[str, Stored]) -> dict[str, Stored]:
            return {
                ours: tuple(name.replace("layers.{}", block) for name in as_tuple(stored))
                for ours, stored in names.items()
                if ours.startswith("blocks.")
            }

        names = model.names
        if_stored = {
            pattern: {**changes, "parameters": moved(changes["parameters"])}
            for pattern, changes in names.if_stored.items()
        }
        self.names = replace(names, if_stored=if_stored, ignored=("*",)).but(
            layers={**moved(names.layers), **own}, parameters=moved(names.parameters)
        )

    def layout(self, ids: list[int], annotations: Annotations) -> PromptInputs:
        return self.rotary.inputs(ids)

    def input_to_first_block(self, embedded: Tensor, batch: Batch) -> BlockState:
        assert batch.handed is not None
        both = self.concat(self.embedding_norm.of(embedded), self.hidden_norm.of(batch.handed))
        return self.merge(both), None

    def arguments_for_blocks(self, batch: Batch) -> BlockArguments:
        return [(batch, self.rotary(batch))]
