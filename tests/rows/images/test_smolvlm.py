"""SmolVLM-256M, with its real weights, against transformers."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from polyrail import Engine, SamplingParams
from tests.vision import SMOLVLM, asking

TOKENS = 16


def drawing(shape, colour, size):
    image = Image.new("RGB", size, "white")
    middle = size[0] // 2
    getattr(ImageDraw.Draw(image), shape)((middle - 70, 20, middle + 70, 160), fill=colour)
    return image


@pytest.mark.parametrize(
    ("pieces", "word"),
    [
        ([drawing("ellipse", "red", (400, 180)), "What colour is the circle?"], "red"),
        (
            [
                "Here is one picture: ",
                drawing("ellipse", "green", (800, 180)),
                drawing("rectangle", "blue", (760, 180)),
                "What colour is the square?",
            ],
            "blue",
        ),
    ],
    ids=["one image", "two images"],
)
def test_the_tokens_are_those_of_transformers(pieces, word):
    chat = asking(*pieces)
    inputs = AutoProcessor.from_pretrained(SMOLVLM).apply_chat_template(
        asking(
            *(one if isinstance(one, str) else {"type": "image", "image": one} for one in pieces)
        ),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    theirs = model.generate(
        **inputs,
        max_new_tokens=TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    with Engine(SMOLVLM, dtype="float32") as engine:
        [ours] = engine.chat(chat, SamplingParams(max_tokens=TOKENS, temperature=0, logprobs=0))
    [output] = ours.outputs
    assert ours.prompt_token_ids + output.token_ids == theirs.sequences[0].tolist()
    logprobs = torch.cat(theirs.logits).log_softmax(-1).amax(-1)
    assert output.token_logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)
    print(repr(output.text), (torch.tensor(output.token_logprobs) - logprobs).abs().max())
    assert word in output.text.lower()
