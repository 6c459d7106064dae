"""Every family on several ranks, beside itself on one, which other tests hold to transformers."""

import pytest

from polyrail.models.families import FAMILIES
from tests.models.prefix_models import write_prefix_model
from tests.models.quantized.test_every_family import PREFIX_MODELS, VARIANT_OF
from tests.models.sharding.ranks import Model
from tests.models.variants import VARIANTS
from tests.searching import write_encoder_decoder
from tests.tiny import write_tiny

MORE_VARIANTS = [
    "baichuan2-13b",
    "bloom-six-heads",
    "chatglm3-ungrouped",
    "gpt2-options",
    "llama-biases",
    "llama-odd",
    "opt",
]
SMOL_SHAPES = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}


@pytest.mark.parametrize("name", [*FAMILIES, *MORE_VARIANTS])
def test_it_answers_as_on_one_rank(variant, tmp_path, name):
    folder = tmp_path
    if (known := VARIANT_OF.get(name, name)) in VARIANTS:
        folder = variant(known)[0]
    elif name in PREFIX_MODELS:
        write_prefix_model(folder, PREFIX_MODELS[name])
    else:
        heads = {} if name == "t5" else {"encoder_attention_heads": 6}
        write_encoder_decoder(folder, name, **heads)
    model = Model(folder)
    model.assert_as_on_one_rank((3, 1), (4, 1), (2, 2))
    for rank in (rank for stage in model.stages for rank in stage):
        assert "reference" not in {binding.provider for binding in rank.registry.bindings}
        assert [len(one.segments) for one in rank.graphs.by_size.values()] == [1]


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    sizes = SMOL_SHAPES | {"num_hidden_layers": 4, "vocab_size": 331, "tie_word_embeddings": True}
    return Model(write_tiny(tmp_path_factory.mktemp("smol"), tokenizer=False, **sizes))


@pytest.mark.parametrize(
    ("tp", "heads"),
    [
        (2, [(3, 1), (6, 2)]),
        (3, [(3, 1)] * 3),
        (4, [(1, 1), (2, 1), (3, 1), (3, 1)]),
        (9, [(1, 1)] * 9),
    ],
)
def test_nine_heads_with_three_kv_heads(smol, tp, heads):
    smol.assert_as_on_one_rank((tp, 1))
    held = [rank.model.blocks[0].attention.attend.op for rank in smol.stages[0]]
    assert [(op.heads, op.kv_heads) for op in held] == heads


def test_stages_change_no_bit_and_hold_each_block_once(smol):
    smol.assert_as_on_one_rank((1, 2), (1, 4), (1, 3), tolerance=0)
    models = [rank.model for (rank,) in smol.stages]
    held = [name for model in models for name, _ in model.named_parameters()]
    expected = [name for name, _ in smol.skeleton.named_parameters()]
    assert sorted(held) == sorted([*expected, "norm.weight", "norm.weight"])
    assert [len(model.cached_layers()) for model in models] == [1, 2, 1]


@pytest.mark.parametrize("reference", [False, True])
def test_ranks_exchange_what_the_docs_say_through_their_group(smol, reference):
    smol.assert_as_on_one_rank((2, 1), one_host=False, reference=reference)
    prompt, steps = [("sum", 11, 72)] * (2 * 4 + 1), [("sum", 1, 72)] * (2 * 4 + 1) * 3
    assert smol.stages[0][0].peers.group.exchanged == [*prompt, *steps, ("gather", 14, 171)]


def test_random_weights_are_the_same_on_any_ranks(variant):
    Model(variant("mixtral")[0], random=True).assert_as_on_one_rank((2, 2))
