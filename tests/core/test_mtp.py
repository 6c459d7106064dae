"""The MTP drafter beside transformers' MtpModel. A wrong head changes no output, only speed."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from polyrail import Engine, ModelError, OptionError, SamplingParams
from polyrail.core.sampling.speculation.mtp import MtpDrafter
from tests.support import edit_json, oracle, random_ids
from tests.tiny import write_tiny

PARAMS = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=1, temperature=2, seed=0)
OPTIONS = {"block_size": 8, "num_blocks": 64, "max_batch_tokens": 16}
WIDTH = 64
DEEPSEEK = (
    "layers.2",
    ("layers.2.enorm", "layers.2.hnorm", "layers.2.shared_head.norm"),
    "layers.2.eh_proj",
)
STORED = {
    "deepseek_v3": DEEPSEEK,
    "glm4_moe": DEEPSEEK,
    "ernie4_5_moe": ("mtp_block.0", ("mtp_emb_norm.0", "mtp_hidden_norm.0"), "mtp_linear_proj.0"),
}
"""The names of a head's block, its norms and its projection."""


def write_with_head(folder, family):
    """The head's block is one of another random model: dense in ERNIE, and otherwise sparse."""
    # With few tokens, a random head is right often enough for drafts to be accepted too.
    sizes = {"vocab_size": 4, "pad_token_id": None, "tokenizer": False, "num_mtp_layers": 1}
    sizes |= {} if family == "ernie4_5_moe" else {"first_k_dense_replace": 1}
    block, norms, projection = STORED[family]
    donor = load_file(write_tiny(folder / "donor", family, seed=1, **sizes) / "model.safetensors")
    taken = "layers.0" if family == "ernie4_5_moe" else "layers.1"
    tensors = {name.replace(taken, block): x for name, x in donor.items() if taken in name}
    generator = torch.Generator().manual_seed(0)
    tensors |= {f"model.{x}.weight": 1 + torch.randn(WIDTH, generator=generator) / 3 for x in norms}
    tensors[f"model.{projection}.weight"] = torch.randn(WIDTH, 2 * WIDTH, generator=generator) / 8
    model = write_tiny(folder / "model", family, **sizes)
    tensors |= {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    return model


def transformers_head(folder):
    """Returns what gives the logits of a draft's next token."""
    from transformers.modeling_layers import MtpModel

    model = oracle(folder)
    # transformers looks for the head at the depth of the published models.
    model._keys_to_ignore_on_load_unexpected = [r"layers\.2\..*", "mtp"]
    head = MtpModel.from_pretrained(model).eval()

    @torch.inference_mode()
    def logits(tokens, draft):
        hidden = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for length in range(len(draft) + 1):
            ids = torch.tensor([tokens[1:] + draft[:length]])
            output = head.forward_layer(0, hidden, torch.arange(ids.shape[1])[None], None, ids)
            hidden = torch.cat([hidden, output[:, -1:]], dim=1)
        return head.shared_head(output[0, -1])

    return logits


@pytest.mark.parametrize("family", STORED)
def test_drafts_are_transformers_and_change_no_bit(tmp_path, family):
    folder = write_with_head(tmp_path, family)
    prompts = [random_ids(length, length, vocabulary=4) for length in (3, 37, 37)]
    with Engine(folder, **OPTIONS) as engine:
        expected = [result.outputs for result in engine.generate(prompts, PARAMS)]
    seen, extend = [], MtpDrafter._extend

    def watched(drafter, drafts, hidden):
        for draft, row in zip(drafts, drafter._runner.model.logits(hidden), strict=True):
            seen.append((draft.state.sequence.tokens.copy(), draft.tokens.copy(), row.clone()))
        return extend(drafter, drafts, hidden)

    with (
        Engine(folder, speculate="mtp", **OPTIONS) as engine,
        mock.patch.object(MtpDrafter, "_extend", watched),
    ):
        results = [*engine.generate(prompts[:2], PARAMS), *engine.generate(prompts[2], PARAMS)]
        assert [result.outputs for result in results] == expected
        stats = engine.stats()
    assert stats.prefix_hit_tokens > 0
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert any(draft for _, draft, _ in seen)
    theirs = transformers_head(folder)
    for tokens, draft, logits in seen:
        torch.testing.assert_close(logits, theirs(tokens, draft), atol=1e-3, rtol=0)


def test_a_model_without_a_head_is_refused(tiny, tmp_path):
    with pytest.raises(OptionError, match="has no MTP head"):
        Engine(tiny, speculate="mtp")
    with pytest.raises(ModelError, match=r"lacks the tensor layers\.2\."):
        Engine(write_tiny(tmp_path, "deepseek_v3"), speculate="mtp")


def test_a_head_that_the_config_does_not_declare_is_not_dropped_silently(tmp_path):
    folder = write_with_head(tmp_path, "deepseek_v3")
    edit_json(folder / "config.json", ["num_mtp_layers"], num_nextn_predict_layers=0)
    with pytest.raises(ModelError, match="has no place for"):
        Engine(folder)
