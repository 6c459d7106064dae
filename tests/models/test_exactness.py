"""Our numbers beside transformers', on real weights, in each build and dtype, and in training."""

from pydoc_data.topics import topics

import pytest
import torch

from polyrail import Engine, SamplingParams
from polyrail.devices.cpu.native import BUILD_VARIABLE, runnable_builds
from polyrail.models.batch import Batch
from polyrail.models.loading.loader import ModelSource
from polyrail.ops import AttentionMetadata
from tests.models.oracles import assert_matches, whole
from tests.support import log_probs, oracle, random_ids
from tests.tiny import GPT2, SMOL, write_tiny

TEXT = topics["assignment"]


@pytest.mark.parametrize("build", runnable_builds())
def test_each_build(tiny, build, monkeypatch):
    monkeypatch.setenv(BUILD_VARIABLE, build)
    with Engine(tiny) as engine:
        assert {binding.provider for binding in engine.info.ops} == {build}
        assert_matches(engine, whole(oracle(tiny)), [random_ids(n, n) for n in (1, 37, 300)], 24)


@pytest.mark.parametrize(("name", "fixture"), [(SMOL, "smol"), (GPT2, "gpt2")])
def test_real_models(name, fixture, request):
    prompts = ["The sky is", "def fibonacci(n):\n", TEXT[:1500]]
    assert_matches(request.getfixturevalue(fixture), whole(oracle(name)), prompts, 32)


@pytest.mark.parametrize(
    ("name", "dtype"), [(SMOL, "bfloat16"), (SMOL, "float16"), (GPT2, "bfloat16")]
)
def test_narrow_types_err_no_more_than_transformers(name, dtype):
    with Engine(name, dtype=dtype) as engine:
        (result,) = engine.generate(TEXT[:400], SamplingParams(max_tokens=1, prompt_logprobs=True))
    ids = result.prompt_token_ids

    def scores(dtype):
        return log_probs(oracle(name, dtype), ids[:-1])[range(len(ids) - 1), ids[1:]]

    exact = scores(torch.float32)
    ours = (torch.tensor(result.prompt_logprobs[1:]) - exact).abs()
    theirs = (scores(getattr(torch, dtype)) - exact).abs()
    assert 0 < ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_references_give_transformers_gradients(tmp_path, family):
    """With no cache and no packing, the same model file can be trained."""
    source = ModelSource(str(write_tiny(tmp_path, family)), "huggingface")
    weights, _ = source.stored_weights()
    model = source.model
    for name, empty in list(model.named_parameters()):
        path, _, kind = name.rpartition(".")
        weights.fill(name, values := torch.empty(empty.shape))
        setattr(model.get_submodule(path), kind, torch.nn.Parameter(values))
    ids = torch.tensor(random_ids(30))
    rows = AttentionMetadata(torch.tensor([0, 30]), torch.tensor([30]), [0, 30], [30])
    logits = model.head(model(Batch(ids, torch.arange(30), rows)))
    torch.nn.functional.cross_entropy(logits[:-1], ids[1:]).backward()

    theirs = oracle(tmp_path).requires_grad_()
    theirs(ids[None], labels=ids[None]).loss.backward()
    table = model.embedding or model.head
    torch.testing.assert_close(table.weight.grad, theirs.get_input_embeddings().weight.grad)
