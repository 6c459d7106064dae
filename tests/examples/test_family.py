"""The example family, installed by pip and found by its entry point, and plugins that go wrong."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from polyrail import Engine, ModelError
from tests.internals import runner_of
from tests.models.oracles import assert_matches, whole
from tests.support import oracle, random_ids
from tests.tiny import write_tiny

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "family"
SOURCE = (EXAMPLE / "polyrail_granite.py").read_text()
HOOK = "from polyrail.models.parts import *\n@hookimpl\ndef polyrail_families(): "


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    work = tmp_path_factory.mktemp("family")
    source = shutil.copytree(EXAMPLE, work / "source")  # a build writes beside its source
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check")
    pip = (sys.executable, "-m", "pip", "install", *offline)
    subprocess.run([*pip, "--target", work / "site", source], check=True)
    return work / "site"


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    multipliers = {"embedding_multiplier": 3, "attention_multiplier": 0.1}
    multipliers |= {"residual_multiplier": 0.4, "logits_scaling": 0.7}
    return write_tiny(tmp_path_factory.mktemp("granite"), "granite", **multipliers)


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    yield
    sys.modules.pop("polyrail_granite", None)


@pytest.fixture
def install_rival(tmp_path, monkeypatch):
    """Another package, whose entry point has the example's name."""

    def install(source):
        (tmp_path / "rival.py").write_text(source)
        (record := tmp_path / "rival-1.dist-info").mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: rival\nVersion: 1\n")
        (record / "entry_points.txt").write_text("[polyrail.families]\ngranite = rival\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("rival", None)


def test_without_it_the_family_is_unknown(granite):
    with pytest.raises(ModelError, match="'granite' is not supported"):
        Engine(granite, model_impl="native")


@pytest.mark.usefixtures("installed")
def test_it_matches_transformers_on_the_native_kernels(granite):
    with Engine(granite) as engine:
        assert_matches(engine, whole(oracle(granite)), [random_ids(n, n) for n in (1, 37, 90)], 12)
        runner = runner_of(engine)
        assert "reference" not in {binding.provider for binding in runner.registry.bindings}
        assert {len(one.segments) for one in runner.graphs.by_size.values()} == {1}


def test_it_imports_only_what_is_public_and_the_manual_quotes_it():
    imports = re.findall(r"^from polyrail\S* import \w+", SOURCE, re.MULTILINE)
    assert imports == ["from polyrail import ops", "from polyrail.models.parts import Batch"]
    manual = (ROOT / "docs" / "families.md").read_text()
    (quoted,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert quoted in SOURCE


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_missing_library", "a_missing_library"),
        ("", "no polyrail_families hook"),
        (HOOK + "raise OSError('no licence')", "no licence"),
        (HOOK + "return {'granite': int}", "subclasses of Decoder"),
    ],
)
def test_a_broken_plugin_is_named_and_stops_no_other(granite, install_rival, caplog, source, cause):
    install_rival(source)
    Engine(granite).close()
    assert re.search(rf"granite \(from rival\) failed.*{cause}", caplog.text)


@pytest.mark.usefixtures("installed")
def test_two_plugins_for_one_family_clash_only_over_it(granite, tiny, install_rival):
    install_rival(HOOK + "return {'granite': Llama}")
    with pytest.raises(ModelError, match=r"polyrail-granite.* and .*rival.* 'granite'"):
        Engine(granite)
    Engine(tiny).close()


def test_a_plugin_comes_before_our_own_family(tiny, install_rival):
    install_rival(HOOK + "return {'llama': type('Theirs', (Llama,), {})}")
    with Engine(tiny) as engine:
        assert type(runner_of(engine).model).__name__ == "Theirs"


def test_a_layer_that_a_plugin_gives_no_stored_name_is_named(tiny, install_rival):
    nameless = "{'names': WeightNames(layers={'embedding': 'e', 'head': 'h'})}"
    install_rival(HOOK + f"return {{'llama': type('Theirs', (Llama,), {nameless})}}")
    with pytest.raises(ModelError, match=r"Theirs does not say .* 'blocks.{}.attention_norm'"):
        Engine(tiny)
