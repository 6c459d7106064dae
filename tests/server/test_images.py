"""Images over the three chat protocols, and the places that the server may read them from."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from polyrail import Engine, OptionError, SamplingParams
from polyrail.server.options import ServerOptions
from tests.server.servers import NAME, on_a_thread
from tests.vision import asking, data_url, file_of, picture, write_vision_model

PHOTO = file_of(picture(0))
BLOCK = {
    "type": "image",
    "source": {
        "type": "base64",
        "media_type": "image/png",
        "data": base64.b64encode(PHOTO).decode(),
    },
}
GREEDY = {"temperature": 0, "logit_bias": dict.fromkeys(map(str, range(128, 320)), -100)}


class Site(ThreadingHTTPServer):
    """Serves the photo, or redirects to the address that follows `/to/`."""

    def __init__(self):
        self.visits = visits = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                visits.append(self.path)
                target = self.path.partition("/to/")[2]
                self.send_response(302 if target else 200 if self.path == "/photo" else 404)
                self.send_header("Location", target)
                self.end_headers()
                self.wfile.write(PHOTO)

            def log_message(self, *arguments):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01]).start()


@pytest.fixture(scope="module")
def sites():
    with pytest.MonkeyPatch.context() as patch, Site() as allowed, Site() as other:
        patch.setenv("no_proxy", "*")
        yield allowed, other
        allowed.shutdown()
        other.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"), "idefics3")


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    (album := tmp_path_factory.mktemp("pictures") / "album").mkdir()
    for folder in (album, album.parent):
        (folder / "photo.png").write_bytes(PHOTO)
    (album / "link.png").symlink_to(album.parent / "photo.png")
    return album


@pytest.fixture(scope="module")
def served(model, sites, album):
    allowed = {"allowed_image_hosts": [sites[0].host], "allowed_image_folder": str(album)}
    with on_a_thread(
        model, max_body_bytes=20_000, max_body_image_bytes=60_000, **allowed
    ) as served:
        yield served


@pytest.fixture(scope="module")
def expected(model):
    params = SamplingParams(
        max_tokens=8, temperature=0, logit_bias=dict.fromkeys(range(128, 320), -100)
    )
    with Engine(model) as engine:
        return engine.chat(asking(PHOTO, "What?"), params)[0]


def post(served, *pieces, **fields):
    body = {"messages": asking(*pieces), "max_tokens": 8, **GREEDY, **fields}
    return served.http.post("/v1/chat/completions", json=body)


def at(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_the_three_protocols_give_what_the_engine_gives(served, expected):
    text, length = expected.outputs[0].text, len(expected.prompt_token_ids)
    shared = {"model": NAME, "extra_body": GREEDY}
    chat = served.openai.chat.completions.create(
        messages=asking(PHOTO, "What?"), max_tokens=8, **shared
    )
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (text, length)

    parts = [
        {"type": "input_image", "image_url": data_url(PHOTO)},
        {"type": "input_text", "text": "What?"},
    ]
    items = [{"role": "user", "content": parts}]
    response = served.openai.responses.create(input=items, max_output_tokens=8, **shared)
    assert response.output_text == text
    later = served.openai.responses.create(
        input="And?", previous_response_id=response.id, max_output_tokens=1, **shared
    )
    assert later.usage.input_tokens > length

    messages = asking(BLOCK, "What?")
    assert (
        served.anthropic.messages.create(messages=messages, max_tokens=8, **shared).content[0].text
        == text
    )
    assert (
        served.anthropic.messages.count_tokens(messages=messages, model=NAME).input_tokens == length
    )
    assert served.http.get("/v1/models").json()["data"][0]["reads_images"]


def test_a_tool_may_return_a_screenshot(served):
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    counts = []
    for content in ([], [BLOCK]):
        result = {"type": "tool_result", "tool_use_id": "a", "content": content}
        messages = [*asking("Look"), {"role": "assistant", "content": [call]}, *asking(result)]
        counts.append(served.anthropic.messages.count_tokens(messages=messages, model=NAME))
    assert counts[1].input_tokens > counts[0].input_tokens + 20


def test_a_listed_host_and_folder_are_read(served, sites, album, expected):
    url = f"http://{sites[0].host}"
    for source in (
        f"{url}/photo",
        f"{url}/to/{url}/photo",
        (album / "photo.png").as_uri(),
        "photo.png",
    ):
        message = post(served, at(source), "What?").json()["choices"][0]["message"]
        assert message["content"] == expected.outputs[0].text
    assert "404" in post(served, at(f"{url}/absent")).json()["error"]["message"]


def test_nothing_else_is_read(served, sites, album):
    allowed, other = sites
    outside = album.parent / "photo.png"
    for source in (
        f"http://{other.host}/photo",
        f"http://{allowed.host}@{other.host}/photo",
        f"http://{allowed.host}/to/http://{other.host}/photo",
        str(outside),
        outside.as_uri(),
        "../photo.png",
        "link.png",
    ):
        for part in (at(source), {"type": "image", "path": source}):
            response = post(served, part)
            assert response.status_code == 400
            assert "may not" in response.json()["error"]["message"]
    assert other.visits == []


def test_by_default_only_data_urls_are_read(model, sites, album):
    visits = len(sites[0].visits)
    with on_a_thread(model) as served:
        for source in (f"http://{sites[0].host}/photo", str(album / "photo.png")):
            assert "--allowed-image-" in post(served, at(source)).json()["error"]["message"]
            assert (
                served.http.post("/tokenize", json={"messages": asking(at(source))}).status_code
                == 400
            )
        assert post(served, b"broken").status_code == 400
        assert post(served, PHOTO).status_code == 200
    assert len(sites[0].visits) == visits


def test_only_images_may_exceed_the_limit_of_a_body(served):
    large = file_of(picture(0, 100, 100), "BMP")
    assert post(served, large).status_code == 200
    assert post(served, large, large).status_code == 413
    assert post(served, PHOTO, data_url(large)).status_code == 413
    assert post(served, PHOTO, user="x" * 20_000).status_code == 413


@pytest.mark.parametrize(
    "options", [{"allowed_image_hosts": ["https://example.com"]}, {"allowed_image_folder": ""}]
)
def test_a_place_that_cannot_be_meant_is_refused(options):
    with pytest.raises(OptionError, match="allowed_image"):
        ServerOptions(**options)
