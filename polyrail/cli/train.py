"""`polyrail train`. Other commands never import it."""

import os
from contextlib import suppress
from dataclasses import asdict, fields
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from polyrail.cli.config_file import read_settings
from polyrail.cli.flags import Switch, as_flags
from polyrail.cli.spellings import synonyms_for
from polyrail.cli.terminal import progress, show, show_json
from polyrail.errors import OptionError
from polyrail.gc_pause import gc_paused
from polyrail.train.settings import Kind, Settings

if TYPE_CHECKING:
    GivenFlags = dict[str, Any]
else:
    GivenFlags = as_flags(Settings, Group("Settings", sort_key=1), make=dict)

OLDEST_TORCH = (2, 8)
NO_FLAGS: GivenFlags = {}
PATHS = ("data", "eval_data", "output_dir")
LENGTHS = {"epochs", "max_steps"}
FLOATS = {field.name for field in fields(Settings) if field.type in (float, float | None)}


def train(
    kind: Kind,
    /,
    *,
    config: Annotated[Path | None, Parameter(metavar="FILE")] = None,
    dry_run: Switch = False,
    json: Switch = False,
    flags: GivenFlags = NO_FLAGS,
) -> None:
    """Fine-tune, align or pretrain a model.

    Args:
        kind: sft is supervised fine-tuning on prompts and answers. dpo is direct preference
            optimisation on chosen and rejected answers. pretrain predicts the next token of text.
            grpo is reinforcement learning from rewards for the model's own answers.
        config: A JSON or YAML file of settings, such as learning_rate. Flags override it.
        dry_run: Check the data and show its first examples as they would be trained. No weights
            are read, and nothing is written.
        json: Print the result as one line of JSON.
    """
    if tuple(map(int, (found := version("torch")).split(".")[:2])) < OLDEST_TORCH:
        raise OptionError(f"Training needs torch 2.8 or later, and this is {found}.")
    given = _override(_read_config(config.expanduser(), kind) if config else {}, flags)
    with gc_paused():
        from polyrail.train.output import stored_settings

    if given.get("resume") is True and isinstance(folder := given.get("output_dir"), str):
        if not (stored := stored_settings(Path(_absolute(folder)))) and "model" not in given:
            raise OptionError(f"{folder} holds no run to resume. Check the output_dir.")
        given = _override(stored, given)
    if dry_run:
        _show_examples(kind, Settings.named(_with_absolute_paths({"output_dir": "."} | given)))
        return
    settings = Settings.named(_with_absolute_paths(given))
    with gc_paused():
        from polyrail.train.launch import launch

    if (report := launch(kind, settings, progress)) is None:
        return
    if json:
        show_json(asdict(report))
        return
    last = {"loss": report.loss, "held-out loss": report.eval_loss}
    if kind == "grpo":
        last = {"reward": report.reward, "held-out reward": report.eval_reward}
    figures = "".join(f", {name} {x:.4f}" for name, x in last.items() if x is not None)
    flag = f"--model {settings.model} --lora" if report.is_adapter else "--model"
    show(f"Trained for {report.steps} steps{figures}.")
    show(f"Use it with: polyrail serve {flag} {report.output_dir}")


def _show_examples(kind: Kind, settings: Settings) -> None:
    from polyrail.models.loading.loader import ModelSource
    from polyrail.text.tokenizer import Tokenizer
    from polyrail.train.data import open_data
    from polyrail.train.data.preview import preview
    from polyrail.train.grpo.rewards import Rewards

    Rewards(settings.reward, settings.reward_weights).close()
    source = ModelSource(settings.model, settings.hub)
    data, _ = open_data(kind, settings, source, datetime.now())
    for line in preview(data, Tokenizer.load(source.folder)):
        show(line)


def _read_config(path: Path, kind: Kind) -> dict[str, Any]:
    pairs = read_settings(path, example='{"max_steps": 100}')
    synonyms, given = synonyms_for(["train", kind]), {}
    for key, value in pairs:
        flag = "--" + str(key).replace("_", "-")
        if (name := synonyms.get(flag, flag)[2:].replace("-", "_")) in given:
            raise OptionError(f"{path} sets {name} twice. Keep one.")
        if name in FLOATS and isinstance(value, str):
            with suppress(ValueError):
                value = float(value)  # YAML takes 1e-4 for a string.
        if isinstance(value, float) and value.is_integer() and name not in FLOATS:
            value = int(value)
        if name == "columns" and isinstance(value, dict):
            value = ",".join(f"{ours}={theirs or ''}" for ours, theirs in value.items())
        given[name] = value
    return given


def _override(settings: dict[str, Any], by: dict[str, Any]) -> dict[str, Any]:
    """Overrides `settings`. If `by` has epochs or max_steps, it replaces both of them."""
    dropped = LENGTHS if LENGTHS & by.keys() else ()
    return {name: value for name, value in settings.items() if name not in dropped} | by


def _with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    """Makes paths absolute, so that the run can be resumed or loaded from another directory."""
    texts = {name: value for name, value in given.items() if value and isinstance(value, str)}
    paths = {name: _absolute(texts[name]) for name in (*PATHS, "model") if name in texts}
    if not os.path.isdir(paths.get("model", "")):  # noqa: PTH112
        paths.pop("model", None)
    if isinstance(rewards := given.get("reward"), list | tuple | str):
        listed = [rewards] if isinstance(rewards, str) else rewards
        given = given | {"reward": [_absolute(x) if ":" in str(x) else x for x in listed]}
    return given | paths


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 (these never raise)
