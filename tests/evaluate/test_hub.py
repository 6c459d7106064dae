"""Fetching a data set, with the real client talking to a double on loopback."""

from dataclasses import replace

import pytest

from polyrail.errors import OptionError
from polyrail.evaluate.benchmarks import MMLU
from polyrail.evaluate.dataset import load_tasks
from polyrail.models.loading.hub import background
from tests.evaluate.samples import ROWS, as_parquet, laid_out, mmlu_records, plainly
from tests.models.hub.double import Handler
from tests.models.hub.support import server  # noqa: F401

SMALL_MMLU = replace(MMLU, subject_count=2)
FARM, LOGIC = ROWS["farm_animals", "test"], ROWS["logic", "test"]
LOGIC_TEST = "logic/test-00000-of-00001.parquet"


class DataSetHandler(Handler):
    def do_GET(self):  # noqa: N802
        hub = self.server
        if self.path.partition("?")[0] == "/api/datasets/cais/mmlu":
            siblings = [{"rfilename": name} for name in hub.files]
            self.send_listing({"id": "cais/mmlu", "sha": hub.commit, "siblings": siblings})
        elif self.path.startswith("/datasets/cais/mmlu/resolve/"):
            *_, revision, name = self.path.split("/", 6)
            self.send_file(name, hub.files_at(revision))
        else:
            self.send(404, b"{}")


@pytest.fixture
def hub(server):  # noqa: F811
    unwanted = ["README.md", "data.tar", "all/test-00000-of-00001.parquet"]
    unwanted += ["auxiliary_train/train-00000-of-00001.parquet"]
    server.RequestHandlerClass = DataSetHandler
    server.files = laid_out("{subject}/{long}-00000-of-00001.parquet", form=as_parquet)
    server.files |= dict.fromkeys(unwanted, b"?")
    return server


def fetched(**options):
    return plainly(task.question for task in load_tasks(SMALL_MMLU, ["test"], **options))


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    assert fetched(subjects=["logic"], shots=1) == LOGIC
    assert sorted(hub.downloads) == ["logic/dev-00000-of-00001.parquet", LOGIC_TEST]
    assert fetched() == FARM + LOGIC
    assert hub.downloads[2:] == ["farm_animals/test-00000-of-00001.parquet"]


def test_a_new_version_replaces_the_cached_one(hub):
    fetched()
    hub.push(LOGIC_TEST, as_parquet(mmlu_records("logic", LOGIC[:1])))
    assert fetched() == FARM + LOGIC[:1]


def test_a_typo_downloads_nothing(hub):
    with pytest.raises(OptionError, match="Did you mean 'logic'"):
        fetched(subjects=["farm_animals", "logik"])
    assert hub.downloads == []


def test_offline_the_cache_serves_but_a_part_is_not_the_whole(hub, monkeypatch):
    fetched(subjects=["logic"])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert fetched(subjects=["logic"]) == LOGIC
    for more in ({}, {"subjects": ["logic"], "shots": 1}):
        with pytest.raises(OptionError, match=r"HF_HUB_OFFLINE.*--data-dir"):
            fetched(**more)
    assert hub.listings == 1


def test_a_silent_hub_is_not_waited_for(hub, monkeypatch):
    fetched(subjects=["logic"])
    hub.silent = True
    monkeypatch.setattr(background, "TIMEOUT_IF_CACHED", 0.05)
    monkeypatch.setattr(background, "TIMEOUT", 0.05)
    assert fetched(subjects=["logic"]) == LOGIC
    with pytest.raises(OptionError, match=rf"Cannot reach {hub.url}.*HF_ENDPOINT.*--data-dir"):
        fetched()


@pytest.mark.parametrize(
    ("fault", "value", "complaint"),
    [
        ("listing_status", 401, "HTTP 401"),
        ("breaks_off", LOGIC_TEST, f"The download of {LOGIC_TEST}"),
        ("files", {"README.md": b"?"}, "has no Parquet files"),
    ],
)
def test_a_failure_is_one_line(hub, fault, value, complaint):
    setattr(hub, fault, value)
    with pytest.raises(OptionError, match=complaint) as caught:
        fetched()
    assert "\n" not in str(caught.value)
