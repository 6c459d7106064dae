"""Resuming, stopping, and what a run does to its folder."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from polyrail.errors import DeviceError, ModelError, OptionError, PolyrailError
from polyrail.interrupts import Terminated
from polyrail.train import run, tensor_store
from polyrail.train.optimizer import learning_rate
from tests.models.prefix_models import write_prefix_model
from tests.support import edit_json
from tests.tiny import CHAT_TEMPLATE, write_tiny
from tests.train.support import curve, metrics, opened, settings, train, write_data, write_lines


def checkpoints(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def interrupt_at(monkeypatch):
    def arrange(when, blow=signal.SIGINT):
        step = run.Run.step

        def interrupted(self, number):
            if number == when:
                os.kill(os.getpid(), blow)
            return step(self, number)

        monkeypatch.setattr(run.Run, "step", interrupted)

    return arrange


@pytest.mark.parametrize(("kind", "lora_rank"), [("sft", 0), ("dpo", 4), ("pretrain", 0)])
def test_ctrl_c_saves_and_resuming_changes_nothing(
    tiny, tmp_path, out, interrupt_at, kind, lora_rank
):
    data = write_data(tmp_path / "data.jsonl", kind)
    options = {"max_steps": 7, "lora_rank": lora_rank, "warmup_steps": 2, "max_length": 64}
    expected = train(tiny, data, whole := tmp_path / "whole", kind, **options)

    interrupt_at(4)
    with pytest.raises(KeyboardInterrupt):
        train(tiny, data, out, kind, **options)
    assert checkpoints(out) == ["step-000004"]
    assert not list(out.glob("*.safetensors"))

    found = train(tiny, data, out, kind, resume=True, **options)
    assert curve(found, "step") == list(range(1, 8))
    assert curve(found) == pytest.approx(curve(expected), abs=1e-5)
    assert {path.name for path in out.iterdir()} == {path.name for path in whole.iterdir()}
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_sigterm_saves_as_ctrl_c_does(tiny, data, out, interrupt_at):
    interrupt_at(2, signal.SIGTERM)
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Terminated):
        train(tiny, data, out)
    assert checkpoints(out) == ["step-000002"]
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("system", ["Be brief.", None])
def test_a_run_of_the_first_release_resumes_with_the_column_that_it_ignored(
    tiny, tmp_path, out, caplog, system
):
    data = write_lines(tmp_path / "data.jsonl", [{"src": "q", "tgt": "a", "system": system}])
    train(tiny, data, out, max_steps=1, columns="system=")
    state = json.loads((path := out / "checkpoints/step-000001/state.json").read_text())
    del state["identity"][run.READS_WHOLE_ROWS]
    path.write_text(json.dumps(state))
    assert len(train(tiny, data, out, max_steps=2, resume=True)) == 2
    assert ("used from here on" in caplog.text) == bool(system)
    write_lines(data, [{"src": "q", "tgt": "a", "system": "Be long."}])
    with pytest.raises(OptionError, match="checksum of the data"):
        train(tiny, data, out, max_steps=3, resume=True)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """Never write these files again: they stand for what users have stored."""
    stored = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "stored")
    options = {"max_steps": 4, "max_length": 8, "lr_scheduler": "constant", "learning_rate": 0.01}
    inputs = stored / "model", stored / "ids"
    found = train(*inputs, stored / "out", "pretrain", resume=True, **options)
    expected = train(*inputs, tmp_path / "whole", "pretrain", **options)
    assert curve(found, "step") == [3, 4]
    assert curve(found) == pytest.approx(curve(expected)[2:], abs=1e-4)


def test_a_finished_run_can_go_further_and_keeps_its_last_checkpoints(tiny, data, out):
    train(tiny, data, out, save_steps=1)
    before = (out / "model.safetensors").read_bytes()
    assert checkpoints(out) == ["step-000002", "step-000003"]
    assert len(train(tiny, data, out, resume=True, epochs=2, keep_checkpoints=1)) == 6
    assert checkpoints(out) == ["step-000006"]
    assert (out / "model.safetensors").read_bytes() != before
    with pytest.raises(OptionError, match="has made 6 steps"):
        train(tiny, data, out, resume=True)


@pytest.mark.parametrize("save_steps", [1, 100])
def test_a_loss_that_is_not_finite_replaces_nothing(tiny, data, out, monkeypatch, save_steps):
    train(tiny, data, out, max_steps=2, keep_checkpoints=1)
    good = contents(out / "checkpoints") | {"model": (out / "model.safetensors").read_bytes()}
    monkeypatch.setattr(run, "learning_rate", lambda *_: 1e37)
    with pytest.raises(PolyrailError, match=r"is (nan|-?inf), so .*step-000002 is kept"):
        train(tiny, data, out, max_steps=9, resume=True, keep_checkpoints=1, save_steps=save_steps)
    assert (
        contents(out / "checkpoints") | {"model": (out / "model.safetensors").read_bytes()} == good
    )


def test_a_full_disk_leaves_the_last_checkpoint(tiny, data, out, monkeypatch):
    expected = train(tiny, data, out.with_name("whole"), max_steps=4, lr_scheduler="constant")
    train(tiny, data, out, max_steps=2, lr_scheduler="constant")

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(tensor_store._Writer, "lookup_object", full)
        with pytest.raises(OptionError, match=r"cannot be written .*No space"):
            train(tiny, data, out, max_steps=4, resume=True, lr_scheduler="constant")
    found = train(tiny, data, out, max_steps=4, resume=True, lr_scheduler="constant")
    assert curve(found) == pytest.approx(curve(expected), abs=1e-5)


def test_named_chat_templates_go_with_the_tuned_model(tiny, data, out, tmp_path):
    original = shutil.copytree(tiny, tmp_path / "original")
    template = "additional_chat_templates/tool_use.jinja"
    (original / template).parent.mkdir()
    (original / template).write_text("{{ tools }}")
    (original / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    for overwrite in (False, True):
        train(original, data, out, max_steps=1, overwrite=overwrite)
        assert (out / template).read_text() == "{{ tools }}"


def test_a_folder_is_never_overwritten_unasked(tiny, data, out):
    train(tiny, data, out, max_steps=2)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    with pytest.raises(OptionError, match="already holds a run"):
        train(tiny, data, out)
    with opened(tiny, data, out, resume=True), pytest.raises(OptionError, match="Another run"):
        train(tiny, data, out, overwrite=True)
    with pytest.raises(OptionError, match="own folder"):
        train(out, data, out, overwrite=True)
    assert contents(out) == before

    train(tiny, data, out, overwrite=True, lora_rank=2, max_steps=1)
    assert len(metrics(out)) == 1
    assert checkpoints(out) == ["step-000001"]
    assert [path.name for path in out.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("asked", [{}, {"overwrite": True}, {"resume": True}])
def test_a_folder_of_other_files_is_left_alone(tiny, data, out, asked):
    before = contents(shutil.copytree(tiny, out))
    with pytest.raises(OptionError, match="and no run"):
        train(tiny, data, out, **asked)
    assert contents(out) == before


def test_only_the_same_run_resumes(tiny, data, out, tmp_path):
    train(tiny, data, out, max_steps=1)
    before = contents(out)
    for change in ({"seed": 1}, {"batch_size": 2}, {"lora_rank": 2}):
        with pytest.raises(OptionError, match=f"another run: its {next(iter(change))}"):
            train(tiny, data, out, resume=True, **change)
    with pytest.raises(OptionError, match="checksum of the data"):
        train(tiny, write_data(tmp_path / "other.jsonl", seed=1), out, resume=True)
    with pytest.raises(OptionError, match="checksum of the model"):
        train(write_tiny(tmp_path / "retrained", seed=1), data, out, resume=True)
    assert contents(out) == before

    checkpoint = out / "checkpoints/step-000001"
    os.truncate(next(checkpoint.glob("*.distcp")), 1000)
    with pytest.raises(OptionError, match="step-000001 cannot be read"):
        train(tiny, data, out, resume=True)
    edit_json(checkpoint / "state.json", format=2)
    with pytest.raises(OptionError, match="Upgrade Polyrail"):
        train(tiny, data, out, resume=True)


def test_a_finished_model_with_no_checkpoint_is_not_resumed_over(tiny, data, out):
    train(tiny, data, out, max_steps=1)
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(OptionError, match="no checkpoint to go on from"):
        train(tiny, data, out, resume=True)


def test_a_templates_clock_stands_still_and_its_file_goes_with_its_run(tiny, data, out, tmp_path):
    dated = shutil.copytree(tiny, tmp_path / "dated")
    (dated / "chat_template.jinja").write_text("{{ strftime_now('%S.%f') }}" + CHAT_TEMPLATE)
    for steps in (1, 2):
        assert len(train(dated, data, out, resume=True, max_steps=steps)) == steps
    assert (out / "chat_template.jinja").exists()
    train(tiny, data, out, overwrite=True, max_steps=1)
    assert not (out / "chat_template.jinja").exists()


def test_chosen_layers_alone_are_adapted(tiny, data, out):
    with pytest.raises(OptionError, match="Did you mean 'q_proj'"):
        train(tiny, data, out, lora_rank=2, lora_targets="qproj")
    losses = curve(
        train(
            tiny, data, out, lora_rank=2, lora_targets="v_proj,q_proj", batch_size=12, max_steps=2
        )
    )
    assert losses[1] < losses[0]
    config = json.loads((out / "adapter_config.json").read_text())
    assert config["target_modules"] == ["q_proj", "v_proj"]


def test_models_that_cannot_be_trained(tiny, data, out, tmp_path, monkeypatch):
    (plato := tmp_path / "plato").mkdir()
    write_prefix_model(plato, "plato")
    with pytest.raises(ModelError, match="Only decoders"):
        train(plato, data, out)
    with pytest.raises(OptionError, match="context is 512"):
        train(tiny, data, out, max_length=513)
    monkeypatch.setattr("polyrail.devices.cpu.device.free_memory", lambda: 10**6)
    with pytest.raises(DeviceError, match="Use more devices"):
        train(tiny, data, out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("lr_scheduler", "rates"),
    [
        ("linear", [3, 6, 6, 5, 4, 3]),
        ("cosine", [3, 6, 6, 5.414, 4, 2.586]),
        ("constant", [3, *[6] * 5]),
    ],
)
def test_schedules(lr_scheduler, rates):
    given = settings("m", "d", "o", lr_scheduler=lr_scheduler, warmup_steps=2, min_learning_rate=2)
    found = [learning_rate(step, 6, 6, given) for step in range(1, 7)]
    assert found == pytest.approx(rates, abs=1e-3)
