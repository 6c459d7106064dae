"""Images in requests: their files, their limits, and the caches that they pass through."""

import struct
import zlib
from unittest import mock

import pytest
from PIL import Image

from polyrail import Engine, RequestError, SamplingParams
from polyrail.core.execution import image_encoder
from polyrail.text import image_reader
from tests.vision import (
    IMAGE_TOKEN,
    Reference,
    asking,
    data_url,
    file_of,
    picture,
    write_vision_model,
)

GREEDY = SamplingParams(max_tokens=3, ignore_eos=True, temperature=0, logprobs=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"), "qwen3_vl")


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder, block_size=4, max_images=3, max_image_pixels=10**6) as engine:
        yield engine


@pytest.fixture
def tower_runs(engine):
    tower = engine._loop.executor.runner.model.tower
    with mock.patch.object(tower, "forward", wraps=tower.forward) as forward:
        yield forward


def answer(engine, chat):
    return engine.chat(chat, GREEDY)[0].outputs[0]


def at(source):
    return {"type": "image_url", "image_url": {"url": source}}


def rotated(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(picture(1), kind, exif=exif)


def translucent():
    (image := picture(2)).putalpha(picture(3).convert("L"))
    return image


PHOTOS = {
    "rotated JPEG": rotated("JPEG"),
    "rotated WebP": rotated("WEBP"),
    "alpha": file_of(translucent()),
    "palette": file_of(picture(4).quantize(9), transparency=2),
    "CMYK": file_of(picture(5).convert("CMYK"), "JPEG"),
    "grey": file_of(picture(6).convert("L"), "JPEG", progressive=True),
    "animated": file_of(picture(7), "GIF", save_all=True, append_images=[picture(8)]),
    "three pixels high": file_of(picture(9, 40, 3)),
}


@pytest.mark.parametrize("name", PHOTOS)
def test_a_photo_is_read_as_transformers_reads_it(engine, folder, name):
    chat = asking(PHOTOS[name], "What is it?")
    _, tokens, logprobs = Reference(folder, "qwen3_vl").answer(chat, 3)
    output = answer(engine, chat)
    assert (output.token_ids, output.token_logprobs) == (tokens, pytest.approx(logprobs, abs=1e-4))


def test_every_spelling_of_an_image_gives_the_same_answer(engine, tmp_path):
    (path := tmp_path / "a photo.jpg").write_bytes(content := rotated("JPEG"))
    url = data_url(content)
    with Image.open(path) as opened:
        parts = [
            *map(at, [url.rstrip("="), str(path), path, path.as_uri(), content, opened]),
            {"type": "image_url", "image_url": url},
            {"type": "input_image", "image_url": url, "detail": "auto"},
            {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}},
            {"type": "image", "image": opened},
            {"type": "image", "path": str(path)},
        ]
        for part in parts:
            assert answer(engine, asking(part, "Hi")) == answer(engine, asking(content, "Hi"))


def test_two_images_never_share_a_prefix(engine):
    first, second = picture(20), picture(20)
    second.putpixel((49, 36), (0, 0, 0))
    requests = []
    for image in (first, second, first):
        requests.append(request := engine.prepare(asking("Look at this: ", image), GREEDY))
        list(engine.run([request]))
    ids = requests[0].prompt_token_ids
    assert ids == requests[1].prompt_token_ids
    assert 0 < requests[1].num_cached_tokens <= ids.index(IMAGE_TOKEN)
    assert requests[2].num_cached_tokens >= len(ids) - 4
    assert requests[1].result().outputs != requests[0].result().outputs


def test_a_later_turn_neither_decodes_an_image_nor_runs_the_tower_again(engine, tower_runs):
    chat = asking(picture(21), "One")
    answer(engine, chat)
    with mock.patch.object(Image, "open", side_effect=AssertionError):
        answer(engine, [*chat, {"role": "assistant", "content": "Yes"}, *asking("Two")])
        answer(engine, asking("After other words, there is no prefix hit.", chat[0]["content"][0]))
    assert tower_runs.call_count == 1


def test_an_image_is_computed_again_once_the_caches_have_dropped_it(
    engine, folder, tower_runs, monkeypatch
):
    monkeypatch.setattr(image_encoder, "IMAGE_CACHE_BYTES", 0)
    monkeypatch.setattr(image_reader, "KEPT_PATCH_BYTES", 0)
    request = engine.prepare(asking("a", picture(22)), GREEDY)
    assert request.inputs.images[0].image.tiles is None
    list(engine.run([request]))
    answer(engine, asking("bbbbb", picture(23)))
    again = answer(engine, asking("ccccc", picture(22)))
    assert tower_runs.call_count == 3
    with Engine(folder, block_size=4) as new:
        assert answer(new, asking("ccccc", picture(22))) == again


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_spelt_image_token_stays_text(engine, role):
    chat = [*asking("Hi"), {"role": role, "content": "<|image_pad|>"}, *asking(picture(0), "?")]
    ids = engine.tokenizer.encode_chat(chat).ids
    plain = engine.tokenizer.encode_chat(asking(picture(0))).ids
    assert ids.count(IMAGE_TOKEN) == plain.count(IMAGE_TOKEN)
    assert engine.tokenizer.decode(ids).count("<|image_pad|>") == 1


def test_an_image_that_the_template_would_drop_is_moved_to_a_message_of_the_users(engine):
    [image] = asking(picture(0))[0]["content"]
    call = {"id": "a", "function": {"name": "screenshot", "arguments": "{}"}}
    start = [*asking("Look"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    result = {"role": "tool", "tool_call_id": "a", "content": ["Done", image]}
    encoded = engine.tokenizer.encode_chat([*start, result])
    assert len(encoded.images) == 1
    assert "Done" in engine.tokenizer.decode(encoded.ids[: encoded.images[0].start])


def test_truncation_drops_whole_images(folder):
    chat = [
        *asking(picture(1), "Old"),
        {"role": "assistant", "content": "Yes"},
        *asking(picture(2)),
    ]
    with Engine(folder, max_model_len=80) as engine:
        with pytest.raises(RequestError, match="too long"):
            engine.prepare(chat, GREEDY)
        request = engine.prepare(chat, SamplingParams(max_tokens=3, truncate="left"))
        list(engine.run([request]))
    [span] = request.inputs.images
    assert span.image.content == file_of(picture(2))
    assert request.result().truncated


def png_that_claims(width, height):
    content = bytearray(file_of(picture(0)))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.parametrize(
    ("pieces", "complaint"),
    [
        ([b"not an image"], "not an image in one of these formats"),
        ([file_of(picture(0), "EPS")], "not an image in one of these formats"),
        ([file_of(picture(0), "JPEG")[:-200]], "damaged"),
        ([picture(0), file_of(picture(0))[:100]], "Image 2 of 2: .*damaged"),
        ([png_that_claims(2000, 2000)], "2,000 x 2,000 pixels, and max_image_pixels is 1,000,000"),
        ([png_that_claims(60000, 60000)], "too many pixels"),
        ([at(bytes(21 * 2**20))], "over 20 MiB"),
        ([picture(0, 900, 1)], "aspect ratio"),
        ([b"never decoded"] * 4, "4 images, and max_images is 3"),
        ([at("data:image/png;base64,A")], "not valid base64"),
        ([at("data:image/svg+xml,<svg/>")], "must start like"),
        ([at("no such file.png")], "neither a URL nor an existing file"),
        ([at("x" * 5000)], "cannot be read|neither a URL"),
        ([at(7)], "is a URL, a path"),
        ([{"type": "input_image", "file_id": "file-1"}], "has no URL"),
        ([{"type": "input_audio"}], "only text and images"),
        (["\ud800", picture(0)], "lone surrogate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_and_the_engine_goes_on(engine, pieces, complaint):
    with pytest.raises(RequestError, match=complaint):
        engine.chat(asking(*pieces))
    assert answer(engine, asking(picture(0))).finish_reason == "length"


def test_a_template_with_no_place_for_images_refuses_them(folder):
    template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    with (
        Engine(folder, chat_template=template) as engine,
        pytest.raises(RequestError, match="no place"),
    ):
        engine.chat(asking(picture(0), "Hi"))


def test_a_model_of_text_refuses_images(tiny):
    with (
        Engine(tiny) as engine,
        pytest.raises(RequestError, match="cannot read images: only these"),
    ):
        engine.chat(asking(picture(0)))
