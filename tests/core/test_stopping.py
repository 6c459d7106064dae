"""Where an output ends, and what text it shows, whole and streamed."""

import pytest
from transformers import AutoTokenizer

from polyrail import Engine, SamplingParams
from tests.support import edit_json, scripted
from tests.text.tokenizers_for_tests import write_sentencepiece_style
from tests.tiny import EOS, write_tiny


def play(engine, ids, prompt="Say", **fields):
    """The output when the model says `ids`, after checking that streaming gives the same."""
    params = SamplingParams(**{"max_tokens": len(ids)} | fields)
    with scripted(ids):
        output = engine.generate(prompt, params)[0].outputs[0]
        deltas = list(engine.stream(prompt, params))
    assert "".join(delta.text for delta in deltas) == output.text
    assert [token for delta in deltas for token in delta.token_ids] == output.token_ids
    assert [delta.finish_reason for delta in deltas if delta.finish_reason] == [
        output.finish_reason
    ]
    assert not any("\ufffd" in delta.text for delta in deltas[:-1])
    return output


def encode(engine, *pieces):
    return [token for piece in pieces for token in engine.tokenizer.encode(piece).ids]


def test_the_first_space_is_kept(tmp_path):
    write_sentencepiece_style(write_tiny(tmp_path, tokenizer=False, vocab_size=400))
    with Engine(tmp_path) as engine:
        blue = encode(engine, "The sky is blue")[len(encode(engine, "The sky is")) :]
        assert play(engine, blue, prompt="The sky is").text == " blue"


def test_characters_spread_over_tokens(gpt2):
    ids = encode(gpt2, "鲸鱼 🐳")
    assert play(gpt2, ids).text == "鲸鱼 🐳"
    assert play(gpt2, ids[:-1]).text == gpt2.tokenizer.decode(ids[:-1])


def test_stop_strings_match_on_text(gpt2):
    apart, joined = encode(gpt2, "One", "\n", "\n", "Two"), encode(gpt2, "One", "\n\n", "Two")
    assert len(apart) == len(joined) + 1
    for ids in (apart, joined):
        output = play(gpt2, ids, stop="\n\n")
        assert (output.text, output.finish_reason, output.token_ids) == ("One", "stop", ids[:-1])


def test_the_start_of_a_stop_string_is_shown_when_the_output_ends(engine):
    assert play(engine, list(b"abEN"), stop="END").text == "abEN"
    assert play(engine, [*b"abEN", EOS], stop="END").text == "abEN"


def test_a_stop_string_waits_for_min_tokens(engine):
    assert play(engine, list(b"a.bc.d"), stop=".", min_tokens=3).text == "a.bc"


@pytest.mark.parametrize("end", [EOS, ord("y"), ord("z")])
def test_every_eos_stops_and_is_hidden(tmp_path, end):
    edit_json(write_tiny(tmp_path) / "generation_config.json", eos_token_id=[ord("y"), ord("z")])
    with Engine(tmp_path) as engine:
        output = play(engine, [ord("a"), end, ord("b")])
        assert (output.text, output.token_ids) == ("a", [ord("a"), end])
        assert output.finish_reason == "stop"
        output = play(engine, [ord("a"), end, ord("b")], ignore_eos=True)
        assert (len(output.token_ids), output.finish_reason) == (3, "length")


def test_stop_token_ids_hold_when_eos_is_ignored(engine):
    output = play(engine, [ord("a"), EOS, *b"bcd"], stop_token_ids=[ord("c")], ignore_eos=True)
    assert (output.text, output.finish_reason) == ("ab", "stop")


def test_streamed_choices_join_to_the_whole_ones(smol):
    params = SamplingParams(max_tokens=30, temperature=1, seed=2, n=3, stop=[".", " and"])
    conversation = [{"role": "user", "content": "Describe 鲸鱼 🐳."}]
    texts = [""] * 3
    for delta in smol.stream(conversation, params):
        texts[delta.index] += delta.text
    assert texts == [output.text for output in smol.chat(conversation, params)[0].outputs]


def test_chat_uses_the_template_and_ends_with_the_turn(smol):
    conversation = [{"role": "user", "content": "What is the capital of France?"}]
    (result,) = smol.chat(conversation)
    reference = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    expected = reference.apply_chat_template(conversation, add_generation_prompt=True)
    assert result.prompt_token_ids == expected["input_ids"]
    assert "Paris" in result.outputs[0].text
    assert result.outputs[0].token_ids[-1] == reference.eos_token_id
