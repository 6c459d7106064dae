import pytest

from polyrail.errors import ModelError
from polyrail.models.loading.hub import open_model
from tests.models.hub.double import MODEL

SPLIT = [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
FILES = ["config.json", "mmproj-Q4_K_M.gguf", "tiny-Q4_K_M.gguf", "tiny-Q4_K.gguf", *SPLIT]


@pytest.fixture(autouse=True)
def _only_gguf(server):
    server.files = {name: name.encode() for name in FILES}


@pytest.mark.parametrize(
    ("ending", "files"),
    [("", FILES[2:3]), (":q4_k", FILES[3:4]), (":Q8_0", SPLIT), (f"/{SPLIT[1]}", SPLIT)],
)
def test_only_the_chosen_model_is_downloaded_and_then_works_offline(
    server, hub, monkeypatch, ending, files
):
    assert open_model(MODEL + ending, hub).gguf.read_text() == files[0]
    assert sorted(server.downloads) == files
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert open_model(MODEL + ending, hub).gguf.read_text() == files[0]


def test_an_unknown_quantisation_lists_the_models(server, hub):
    with pytest.raises(
        ModelError, match=r"no GGUF models for Q2_K.*tiny-Q4_K.gguf, tiny-Q4_K_M.gguf"
    ):
        open_model(f"{MODEL}:Q2_K", hub)
    assert not server.downloads
