"""Several LoRA adapters and the base model in the same steps, against PEFT."""

import asyncio
from dataclasses import replace

import pytest
import torch

from polyrail import AsyncEngine, Engine, ModelError, OptionError, RequestError, SamplingParams
from tests.internals import is_idle, runner_of
from tests.models.quantized.checkpoints import quantized_layers, write_pair
from tests.models.quantized.packers import Gptq
from tests.models.test_adapters import write_adapter
from tests.support import log_probs, oracle, random_ids
from tests.tiny import write_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = random_ids(40)
GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=1)
CONFIGS = {
    "all": {"target_modules": "all-linear"},
    "some": {"target_modules": ["v_proj", "up_proj"], "rank_pattern": {"up_proj": 19}},
}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny):
    folders = {name: tmp_path_factory.mktemp(name) for name in CONFIGS}
    return folders, {name: write_adapter(tiny, folders[name], **CONFIGS[name]) for name in CONFIGS}


def using(*names):
    return [replace(GREEDY, lora=name) for name in names]


def assert_equals_peft(result, model):
    (output,) = result.outputs
    with torch.no_grad():
        theirs = log_probs(model, IDS + output.token_ids)[len(IDS) - 1 : -1].max(-1)
    assert output.token_ids == theirs.indices.tolist()
    assert output.token_logprobs == pytest.approx(theirs.values.tolist(), abs=1e-3)


@pytest.mark.parametrize("ops", ["auto", "reference"])
def test_each_equals_peft_in_one_batch(tiny, adapters, ops):
    folders, theirs = adapters
    with Engine(tiny, lora=folders, ops=ops) as engine:
        results = engine.generate([IDS] * 3, using("all", None, "some"))
    for result, model in zip(results, (theirs["all"], oracle(tiny), theirs["some"]), strict=True):
        assert_equals_peft(result, model)


@pytest.mark.parametrize("family", ["gpt2", "bloom", "phi3"])
def test_projections_that_are_stored_fused_or_transposed(tmp_path, family):
    # One pass of the oracle over the whole output would use LongRoPE's long factors throughout.
    sizes = {"original_max_position_embeddings": 64} if family == "phi3" else {}
    model = write_tiny(tmp_path / "model", family, **sizes)
    theirs = write_adapter(model, tmp_path / "lora", target_modules="all-linear")
    with Engine(model) as engine:
        engine.load_lora("one", tmp_path / "lora")
        assert_equals_peft(engine.generate([IDS], using("one"))[0], theirs)


def test_the_weights_of_a_quantised_checkpoint_stay_quantised(tmp_path):
    quantized, twin = write_pair(tmp_path, Gptq(), "llama")
    theirs = write_adapter(twin, tmp_path / "lora", target_modules="all-linear")
    with Engine(quantized, lora={"one": tmp_path / "lora"}, dtype="float32") as engine:
        assert_equals_peft(engine.generate([IDS], using("one"))[0], theirs)
        assert any(path.endswith("qkv") for path in quantized_layers(engine))


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantization": "int4"}])
def test_the_bits_do_not_depend_on_the_load_or_on_other_adapters(tiny, adapters, options):
    folders, names = adapters[0], ["all", None, "some", "all", "all", "some", None, "all"]
    prompts, alone = [IDS[: 40 - 3 * index] for index in range(len(names))], []
    with Engine(tiny, prefix_caching=False, **options) as engine:
        for prompt, name in zip(prompts, names, strict=True):
            if name:
                engine.load_lora(name, folders[name])
            alone += engine.generate([prompt], using(name))
            if name:
                engine.unload_lora(name)
    crowded = {"max_batch_tokens": 17, "block_size": 16, "num_blocks": 9}
    with Engine(tiny, lora=folders, **crowded, **options) as engine:
        for _ in range(2):
            assert engine.generate(prompts, using(*names)) == alone
        assert is_idle(engine)


def test_a_prefix_is_shared_only_within_one_load_of_one_adapter(tiny, adapters):
    folders, theirs = adapters
    with Engine(tiny, lora=folders, block_size=16) as engine:
        for name in ("all", "some", None):
            engine.generate([IDS], using(name))
        engine.unload_lora("some")
        engine.load_lora("some", folders["all"])
        assert_equals_peft(engine.generate([IDS], using("some"))[0], theirs["all"])
        assert engine.stats().prefix_hit_tokens == 0
        engine.generate([IDS], using("all"))
        assert engine.stats().prefix_hit_tokens == 32


def test_a_request_keeps_an_adapter_that_is_unloaded_under_it(tiny, adapters):
    folders, theirs = adapters
    weights = (folders["all"] / "adapter_model.safetensors").stat().st_size
    with Engine(tiny, lora={"all": folders["all"]}, lora_memory=weights) as engine:
        steps = engine.run([request := engine.prepare(IDS, using("all")[0])])
        next(steps)
        engine.unload_lora("all")
        with pytest.raises(RequestError, match="There is no adapter 'all'"):
            engine.generate([IDS], using("all"))
        with pytest.raises(OptionError, match="that lora_memory allows"):
            engine.load_lora("again", folders["all"])
        list(steps)
        assert_equals_peft(request.result(), theirs["all"])
        engine.load_lora("again", folders["all"])
        engine.unload_lora("again")
        assert not any(
            "request_adapters" in name for name, _ in runner_of(engine).model.named_modules()
        )


def test_the_async_engine_loads_between_steps_and_survives_a_refusal(tiny, adapters):
    folders, theirs = adapters

    async def ask():
        async with AsyncEngine(tiny, speculate="ngram") as engine:
            running = asyncio.create_task(engine.generate([IDS], replace(GREEDY, max_tokens=60)))
            await engine.load_lora("some", folders["some"])
            with pytest.raises(RequestError, match="Did you mean 'some'"):
                await engine.unload_lora("somme")
            beams = SamplingParams(max_tokens=3, num_beams=2, lora="some")
            return await engine.generate([IDS] * 2, [*using("some"), beams]), await running

    assert_equals_peft(asyncio.run(ask())[0][0], theirs["some"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "is a DoRA"),
        ({"target_modules": ["embed_tokens"]}, "no linear layer of a block"),
        ({"modules_to_save": ["input_layernorm"]}, "has trained .* whole"),
    ],
)
def test_an_adapter_that_has_to_be_merged_is_refused(engine, tiny, tmp_path, config, message):
    write_adapter(tiny, tmp_path, **config)
    with pytest.raises(ModelError, match=message):
        engine.load_lora("one", tmp_path)
    assert engine.loras == ()


def test_an_adapter_of_another_model_is_refused(tmp_path, adapters):
    with pytest.raises(ModelError, match="It was made for"):
        Engine(write_tiny(tmp_path, intermediate_size=40), lora=adapters[0])
