"""Each model that reads images against transformers, on tiny random weights."""

import json

import pytest
from safetensors.torch import load_file, save_file

from polyrail import Engine, OptionError, RequestError, SamplingParams
from tests.vision import CONFIGS, Reference, asking, picture, write_vision_model

TOKENS = 6
GREEDY = SamplingParams(max_tokens=TOKENS, ignore_eos=True, temperature=0, logprobs=0)
CHATS = [
    asking(picture(0), "What is this?"),
    [
        *asking("First ", picture(1, 30, 90), picture(2, 64, 64)),
        {"role": "assistant", "content": "Two of them."},
        *asking("And", picture(3, 21, 9), "this?"),
    ],
    asking("No image."),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_vision_model(tmp_path_factory.mktemp(name), name) for name in CONFIGS}


def assert_equal_to(reference, engine, chats=CHATS):
    for chat, result in zip(chats, engine.chat(chats, GREEDY), strict=True):
        prompt, tokens, logprobs = reference.answer(chat, TOKENS)
        assert result.prompt_token_ids == prompt
        assert result.outputs[0].token_ids == tokens
        assert result.outputs[0].token_logprobs == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("options", [{}, {"ops": "reference", "max_batch_tokens": 11}], ids=str)
def test_answers_equal_those_of_transformers(folders, family, options):
    with Engine(folders[family], **options) as engine:
        assert engine.info.reads_images
        assert_equal_to(Reference(folders[family], family), engine)


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_answer_has_the_same_bits_alone_and_under_load(folders, family, dtype):
    chats = [*CHATS, *(asking(picture(seed), "Describe it.") for seed in range(4, 9))]
    params = SamplingParams(max_tokens=40, ignore_eos=True, seed=1, temperature=1, logprobs=0)
    with Engine(folders[family], dtype=dtype, block_size=4, prefix_caching=False) as engine:
        alone = [engine.chat(chat, params)[0] for chat in chats]
        longest = max(len(result.prompt_token_ids) for result in alone) + 40
    crowded = {"block_size": 4, "num_blocks": longest // 4 + 8, "max_batch_tokens": 13}
    with Engine(folders[family], dtype=dtype, **crowded) as engine:
        assert engine.chat(chats * 2, params) == alone * 2
        assert engine.stats().preemptions > 0
        assert engine.stats().prefix_hit_tokens > 0


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("qwen3_vl", {"size": {"shortest_edge": 64, "longest_edge": 700}}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
    ],
)
def test_the_processors_settings_can_be_changed(folders, family, settings):
    with Engine(folders[family], image_processor_kwargs=json.dumps(settings)) as engine:
        assert_equal_to(Reference(folders[family], family, **settings), engine, CHATS[:1])


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"sise": 3}, "Did you mean 'size'"),
        ({"size": {"height": 80, "width": 80}}, "not those of the vision tower"),
        ("[1]", "must be JSON"),
    ],
)
def test_wrong_settings_are_refused_at_load(folders, settings, complaint):
    with pytest.raises(OptionError, match=complaint):
        Engine(folders["gemma3"], image_processor_kwargs=settings)


def test_qwen2_5_vl_is_read_in_its_published_layout(tmp_path):
    """That has a flat config, and names `mrope` as a type of RoPE."""
    config = json.loads(
        (path := write_vision_model(tmp_path, "qwen2_5_vl") / "config.json").read_text()
    )
    text = config.pop("text_config")
    del text["rope_parameters"]
    rope = {"rope_theta": 100, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    path.write_text(json.dumps(text | config | rope))
    with Engine(tmp_path) as engine:
        assert_equal_to(Reference(tmp_path, "qwen2_5_vl"), engine)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("lack", ["max_images is 0", "no preprocessor_config", "no vision tower"])
def test_a_model_without_its_tower_still_answers_text(tmp_path, folders, family, lack):
    weights = write_vision_model(tmp_path, family) / "model.safetensors"
    if lack == "no preprocessor_config":
        (tmp_path / "preprocessor_config.json").unlink()
    elif lack == "no vision tower":
        tensors = load_file(weights).items()
        kept = {name: one for name, one in tensors if "vis" not in name and "modal" not in name}
        save_file(kept, weights)
    with Engine(tmp_path, max_images=0 if "max_images" in lack else 16) as engine:
        assert not engine.info.reads_images
        assert_equal_to(Reference(folders[family], family), engine, CHATS[-1:])
        with pytest.raises(RequestError, match=f"cannot read images: .*{lack}"):
            engine.chat(CHATS[0])


def test_a_merged_adapter_changes_the_tower_too(tmp_path, folders):
    import peft
    import torch

    reference = Reference(folders["gemma3"], "gemma3")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "fc1"], init_lora_weights=False)
    peft.get_peft_model(reference.model, config).save_pretrained(tmp_path)
    with Engine(folders["gemma3"], lora=tmp_path) as engine:
        assert_equal_to(reference, engine)
