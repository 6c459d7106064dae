"""transformers' own modules on our ops. The row `model-types` takes many more types through it."""

import json
import logging
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from polyrail import Engine, SamplingParams
from polyrail.errors import ModelError, OptionError
from polyrail.models.loading.loader import ModelSource
from tests.internals import runner_of
from tests.models.oracles import assert_matches, whole
from tests.support import edit_json, oracle, random_ids
from tests.tiny import write_tiny

PROMPTS = [random_ids(length, length) for length in (1, 37, 70)]
SMALL = {"block_size": 16, "num_blocks": 64, "max_batch_tokens": 50}
FORCED = SMALL | {"model_impl": "transformers"}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """It has no family here, and scales its logits."""
    folder = tmp_path_factory.mktemp("granite")
    return write_tiny(folder, "granite", dtype=torch.bfloat16, logits_scaling=0.7)


@pytest.fixture
def no_download(monkeypatch):
    monkeypatch.setattr(ModelSource, "checkpoint", None)


def scores(folder, **options):
    with Engine(folder, **SMALL, **options) as engine:
        (result,) = engine.generate(PROMPTS[2], SamplingParams(max_tokens=1, prompt_logprobs=True))
        return torch.tensor(result.prompt_logprobs[1:]), engine.info


def test_a_type_without_a_family_runs_and_one_line_says_so(granite, caplog):
    with caplog.at_level(logging.WARNING), Engine(granite, dtype="float32", **SMALL) as engine:
        assert_matches(engine, whole(oracle(granite)), PROMPTS, 5)
        assert "reference" not in {binding.provider for binding in engine.info.ops}
    (line,) = caplog.messages
    assert "granite runs on the general backend" in line
    assert "no graphs, tp, pp" in line


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "gpt_oss", "mixtral"])
def test_a_type_with_a_family_can_be_forced_onto_it(tmp_path, family):
    """These have windows, soft caps, learned positions, sinks and both forms of experts."""
    theirs = oracle(write_tiny(tmp_path, family), attn_implementation="eager")
    with Engine(tmp_path, **FORCED) as engine:
        assert_matches(engine, whole(theirs), PROMPTS, 5)
        module = runner_of(engine).model.module
    assert type(module) is type(theirs)
    assert max(parameter.numel() for parameter in module.parameters()) <= 4 * 64  # a router


def test_a_wrapper_runs_as_a_family_only_if_its_text_model_has_one(tmp_path):
    def path_of(**text_config):
        edit_json(tmp_path / "config.json", model_type="llava", text_config=text_config)
        return type(ModelSource(str(tmp_path), "huggingface", model_impl="auto").model).__name__

    assert path_of(vocab_size=32064) == "Llama"  # LLaVA 1.5 leaves Llama's sizes out.
    assert path_of(model_type="granite", num_hidden_layers=1) == "GeneralDecoder"


def test_int8_gives_what_it_gives_the_family(tiny):
    """Both round each row of a matrix alike, whether or not it is fused with others."""
    options = {"dtype": "float32", "quantization": "int8"}
    general, info = scores(tiny, model_impl="transformers", **options)
    torch.testing.assert_close(general, scores(tiny, **options)[0], atol=1e-3, rtol=0)
    assert "linear" not in {binding.op for binding in info.ops}


def test_16_bit_weights_pass_the_float32_check_and_are_not_widened(granite):
    exact, wide = scores(granite, dtype="float32")
    ours, narrow = scores(granite)
    assert 0 < (ours - exact).abs().mean() < 0.05
    assert narrow.weight_bytes == wide.weight_bytes / 2


def test_random_weights_need_only_the_config(granite, no_download):
    assert scores(granite, random_weights=True)[0].isfinite().all()


def test_the_check_refuses_a_module_that_mixes_tokens_outside_attention(granite):
    from transformers.models.granite.modeling_granite import GraniteMLP

    def with_the_previous_token(mlp, x, forward=GraniteMLP.forward):
        return forward(mlp, x + 0.02 * torch.nn.functional.pad(x, (0, 0, 1, -1)))

    with (
        mock.patch.object(GraniteMLP, "forward", with_the_previous_token),
        pytest.raises(ModelError, match=r"'granite' is not supported.*logits differ"),
    ):
        Engine(granite)


def test_a_mask_that_changes_only_far_into_a_sequence_is_refused(granite):
    def in_chunks(batch, head, query, key):
        return (key <= query) & (key // 200 == query // 200)

    with (
        mock.patch("transformers.masking_utils.causal_mask_function", in_chunks),
        pytest.raises(ModelError, match="neither causal nor a sliding window"),
    ):
        Engine(granite)


def test_the_context_ends_where_long_rope_changes(tmp_path, caplog):
    with Engine(write_tiny(tmp_path, "phi3"), **FORCED) as engine:
        assert engine.max_length == 40
    assert "cut to 40 tokens, because RoPE changes" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("mamba", "recurrent state"),
        ("deepseek_v32", "sparse or compressed"),
        ("bloom", "attention interface"),
        ("marian", "encoder"),
        ("vit", "no class that generates text"),
        ("unheard_of", "never runs a checkpoint's own code"),
    ],
)
def test_a_config_is_enough_to_refuse(tmp_path, no_download, model_type, cause):
    edit_json(tmp_path / "config.json", model_type=model_type)
    with pytest.raises(ModelError, match=f"'{model_type}' is not supported.*{cause}"):
        Engine(tmp_path, **FORCED)


@pytest.mark.parametrize("options", [{"lora": "an-adapter"}, {"speculate": "mtp"}])
def test_options_that_it_lacks_are_refused(granite, no_download, options):
    with pytest.raises(OptionError, match=r"general backend|no MTP head"):
        Engine(granite, **options)


def test_whatever_needs_a_family_says_so(granite, no_download):
    message = "'granite' is not supported here.*model_impl native need one"
    with pytest.raises(ModelError, match=message):
        Engine(granite, model_impl="native")
    with pytest.raises(OptionError, match="general backend, which cannot divide"):
        Engine(granite, tp=2)


def test_a_missing_tensor_is_named_and_never_made_up(tmp_path):
    path = write_tiny(tmp_path) / "model.safetensors"
    tensors = {name: one.clone() for name, one in load_file(path).items()}
    del tensors["model.norm.weight"]
    save_file(tensors, path)
    with pytest.raises(ModelError, match=r"lacks the tensor model\.norm\.weight"):
        Engine(tmp_path, **FORCED)


def test_no_code_that_a_checkpoint_names_is_run(tmp_path):
    (write_tiny(tmp_path) / "own.py").write_text("raise SystemExit('It ran.')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(tmp_path / "config.json", auto_map=classes, attn_implementation="not_installed")
    with Engine(tmp_path, **FORCED) as engine:
        assert type(runner_of(engine).model.module).__module__.startswith("transformers.models")


def test_a_quantised_text_model_never_reaches_transformers_quantisers(tmp_path):
    text = {"model_type": "granite", "quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": text}))
    with pytest.raises(ModelError, match="its checkpoint is quantised"):
        Engine(tmp_path)
