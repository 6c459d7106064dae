"""The example programs, each on a tiny checkpoint."""

import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

from polyrail import Engine
from tests.models.prefix_models import write_prefix_model
from tests.text.chinese_tokenizers import write_cpm_tokenizer, write_plato_tokenizer
from tests.text.mbart_tokenizers import VOCAB_SIZE, write_mbart_tokenizer
from tests.tiny import write_tiny

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "The sky is blue, and the sea is blue too."


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        capsys.readouterr()
        names = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out, names

    return run


def write_translator(folder, family):
    """Returns transformers' model and tokenizer."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sides = {f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes}
    config = AutoConfig.for_model(
        family, vocab_size=VOCAB_SIZE, d_model=32, init_std=0.5, decoder_start_token_id=2, **sides
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForSeq2SeqLM.from_config(config).eval()
    model.save_pretrained(folder)
    write_mbart_tokenizer(folder, converted=True)
    return model, AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("chinese", [False, True], ids=["gpt2", "cpm"])
def test_continue_text(example, tmp_path, chinese):
    write_tiny(tmp_path, "gpt2", tokenizer=not chinese, vocab_size=96 if chinese else 320)
    if chinese:
        write_cpm_tokenizer(tmp_path)
    out, names = example("continue_text.py", tmp_path, "天空是")
    with Engine(tmp_path) as engine:
        text = engine.generate("天空是", names["params"])[0].outputs[0].text
    assert text
    assert out == f"天空是{text}\n"


def test_summarise(example, tmp_path):
    model, tokenizer = write_translator(tmp_path, "bart")
    options = {"num_beams": 4, "num_return_sequences": 2, "min_new_tokens": 15}
    options |= {"max_new_tokens": 60, "return_dict_in_generate": True, "output_scores": True}
    found = model.generate(**tokenizer(TEXT, return_tensors="pt"), **options)
    lines = [
        line.split("  ", 1) for line in example("summarise.py", tmp_path, TEXT)[0].splitlines()
    ]
    scores, texts = zip(*lines, strict=True)
    assert list(map(float, scores)) == pytest.approx(found.sequences_scores.tolist(), abs=1e-3)
    expected = tokenizer.batch_decode(found.sequences, skip_special_tokens=True)
    assert list(texts) == [text.strip() for text in expected]


def test_translate(example, tmp_path):
    model, tokenizer = write_translator(tmp_path, "mbart")
    source, expected = tokenizer(TEXT, return_tensors="pt"), []
    for code in ("de_DE", "fr_XX", "zh_CN"):
        forced = tokenizer.convert_tokens_to_ids(code)
        (ids,) = model.generate(
            **source, forced_bos_token_id=forced, num_beams=4, max_new_tokens=60
        )
        expected.append(f"{code}  {tokenizer.decode(ids, skip_special_tokens=True)}")
    assert example("translate.py", tmp_path, TEXT)[0].splitlines() == expected


def test_dialogue(example, tmp_path):
    write_prefix_model(tmp_path, "plato")
    write_plato_tokenizer(tmp_path)
    out, names = example("dialogue.py", tmp_path)
    *earlier, last = names["conversation"]
    with Engine(tmp_path) as engine:
        assert engine.chat(earlier, names["params"])[0].outputs[0].text == last["content"] != ""
    assert out.endswith(f"> 为什么\n{last['content']}\n")
    assert len(out.splitlines()) == 6
