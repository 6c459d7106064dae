"""The chat page in headless Chromium, against a server whose model's words are scripted."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server import agent
from tests.server.servers import KEY, NAME, held, on_a_thread
from tests.vision import file_of, picture, write_vision_model

SCREENSHOTS = Path(__file__).parents[3] / "build/screenshots"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
DESKTOP = {"viewport": {"width": 1280, "height": 860}}
PHONE = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True}

REPLY = """<think>
They want code, so I will show a loop.
</think>

## Summing a list

Use the built-in `sum`, which is **faster** than a loop and *easier* to read:

```python
def total(numbers):
    return sum(number for number in numbers if number is not None and number < 1_000_000)
```

1. It starts from zero.
2. It takes any iterable:
   - lists and tuples
   - generators

| Way | Lines |
|---|---|
| `sum` | 1 |
| A loop | 3 |

> See [the docs](https://docs.python.org/3/) for snake_case_names and 2 * 3 * 4.
"""
HOSTILE = """<img src=x onerror="window.hacked=1"><script>window.hacked=1</script>
[a](javascript:window.hacked=1) ![b](http://127.0.0.1:9/leak.png) `<b>c</b>`

```"><svg/onload=window.hacked=1>
</code></pre><iframe src="/health"></iframe>
```"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with agent.serving_an_agent(tmp_path_factory.mktemp("agent")) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser, served):
    """Opens the page and enters the key. No visit may fail a script or reach another origin."""
    problems, contexts, origins = [], [], []

    def check_address(route):
        if route.request.url.startswith(tuple(origins)):
            route.continue_()
        else:
            problems.append(route.request.url)
            route.abort()

    def open_page(server=served, **device):
        origins.append(server.url)
        contexts.append(context := browser.new_context(**device or DESKTOP))
        context.route("**/*", check_address)
        (page := context.new_page()).on("pageerror", problems.append)
        page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        page.goto(server.url)
        expect(page.get_by_text("needs an API key")).to_be_visible()
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button", name="Save").click()
        expect(page.get_by_role("heading", name=NAME)).to_be_visible()
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def ask(page, text, reply):
    before = page.locator(".assistant").count()
    with agent.saying(reply):
        send(page, text)
        expect(page.locator('.assistant[aria-busy="false"]')).to_have_count(
            before + 1, timeout=30_000
        )
    return page.locator(".assistant").last


@pytest.mark.parametrize(
    ("name", "device"),
    [("desktop", DESKTOP), ("phone", PHONE), ("desktop-dark", DESKTOP | {"color_scheme": "dark"})],
)
def test_an_answer_is_markdown_with_a_folded_thought_and_fits_the_screen(visit, name, device):
    page = visit(**device)
    page.screenshot(path=SCREENSHOTS / f"{name}-empty.png")
    answer = ask(page, "How do I add up a list in Python?", REPLY)
    texts = {
        tag: answer.locator(f".answer {tag}").all_inner_texts()
        for tag in ("h3", "strong", "em", "ol ul li", "th", "a")
    }
    assert list(texts.values()) == [
        ["Summing a list"],
        ["faster"],
        ["easier"],
        ["lists and tuples", "generators"],
        ["Way", "Lines"],
        ["the docs"],
    ]
    expect(answer.locator("pre")).to_contain_text("    return sum(")
    expect(answer.locator(".stats")).to_contain_text(f"{len(REPLY) + 1} tokens")
    expect(answer.locator(".stats")).to_contain_text("tokens/s")
    expect(thought := answer.get_by_text("They want code")).to_be_hidden()
    answer.get_by_text("Thoughts").click()
    expect(thought).to_be_visible()
    assert page.evaluate("[document.body, scroller].every(one => one.scrollWidth <= innerWidth)")
    page.screenshot(path=SCREENSHOTS / f"{name}-answer.png")
    page.get_by_role("button", name="Settings").click()
    page.screenshot(path=SCREENSHOTS / f"{name}-settings.png")
    if name == "phone":
        page.get_by_role("button", name="Cancel").click()
        page.get_by_role("button", name="Show chats").click()
        expect(page.get_by_role("button", name="New chat")).to_be_in_viewport(ratio=1)
        page.screenshot(path=SCREENSHOTS / f"{name}-chats.png", animations="disabled")


def test_no_text_is_ever_html(visit):
    page = visit()
    answer = ask(page, HOSTILE, f"<think>{HOSTILE}</think>{HOSTILE}")
    expect(answer).to_contain_text('<img src=x onerror="window.hacked=1">')
    for _ in range(2):  # The second time, it comes from the browser's storage.
        assert page.locator(":is(#messages, #chats) :is(img, script, iframe, svg, b)").count() == 0
        links = page.locator("#messages a").evaluate_all("links => links.map(one => one.protocol)")
        assert (links, page.evaluate("window.hacked")) == (["http:", "http:"], None)
        page.reload()
        expect(page.locator(".assistant")).to_have_count(1)


def test_text_streams_and_stop_aborts_the_request(visit, served):
    page = visit()
    with agent.saying("abcdef" * 100), held(served.engine) as permits:
        send(page, "Go")
        permits.release(4)
        expect(page.locator(".answer")).to_contain_text("abc")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".stats")).to_contain_text("stopped")
        served.wait_until_idle()
    assert len(page.locator(".answer").inner_text()) <= 4
    with agent.saying("Again."):
        page.get_by_role("button", name="Retry").click()
        expect(page.locator(".answer")).to_have_text("Again.")


def test_settings_and_history_are_sent_and_kept_in_the_browser(visit):
    page = visit()
    page.get_by_role("button", name="Settings").click()
    for label, value in (
        ("System prompt", "Be brief."),
        ("Temperature", "0"),
        ("Max tokens", "50"),
    ):
        page.get_by_label(label).fill(value)
    page.get_by_role("button", name="Save").click()
    ask(page, "One", "A")
    page.reload()
    expect(page.locator(".answer")).to_have_text("A")
    with page.expect_request("**/chat/completions") as sent:
        ask(page, "Two", "B")
    body = sent.value.post_data_json
    assert [message["content"] for message in body["messages"]] == ["Be brief.", "One", "A", "Two"]
    assert (body["temperature"], body["max_tokens"], "top_p" in body) == (0, 50, False)

    page.get_by_role("button", name="New chat").click()
    ask(page, "Three", "C")
    page.get_by_role("button", name="One", exact=True).click()
    expect(page.locator(".answer")).to_have_text(["A", "B"])
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete: One").click()
    expect(page.locator("#chats .title")).to_have_text(["Three"])


def test_a_refusal_is_shown_with_its_cause(visit):
    expect(ask(visit(), "a" * 33_000, "").locator(".error")).to_contain_text("prompt is too long")


@pytest.mark.parametrize(("name", "device"), [("desktop", DESKTOP), ("phone", PHONE)])
def test_images_are_attached_sent_and_kept(visit, tmp_path, name, device):
    files = [
        {
            "name": f"{seed}.png",
            "mimeType": "image/png",
            "buffer": file_of(picture(seed, 3000, 2000)),
        }
        for seed in range(3)
    ]
    expect(visit().get_by_label("Add images")).to_be_hidden()
    with on_a_thread(write_vision_model(tmp_path, "idefics3"), {"max_model_len": 400}) as seeing:
        page = visit(seeing, **device)
        with page.expect_file_chooser() as chooser:
            page.get_by_label("Add images").click()
        chooser.value.set_files([*files, files[0] | {"name": "notes.png", "buffer": b"text"}])
        expect(page.get_by_role("alert")).to_have_text("notes.png cannot be read as an image.")
        page.get_by_label("Remove image 2").click()
        with page.expect_request("**/chat/completions") as sent:
            send(page, "What are these?")
        [message] = sent.value.post_data_json["messages"]
        assert [part["type"] for part in message["content"]] == ["image_url", "image_url", "text"]
        expect(page.locator('.assistant[aria-busy="false"] .stats')).to_contain_text("token")
        page.reload()
        expect(page.locator(".user img")).to_have_count(2)
        expect(page.get_by_label("Add images")).to_be_visible()
        page.locator("#files").set_input_files(files[1])
        expect(page.locator("#attachments img")).to_have_count(1)
        page.screenshot(path=SCREENSHOTS / f"{name}-images.png")
