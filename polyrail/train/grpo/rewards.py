"""Loads reward functions, and calls them as TRL does."""

import asyncio
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from polyrail import Output
from polyrail.errors import OptionError, PolyrailError, first_line, suggest
from polyrail.train.data.prompts import Prompt
from polyrail.train.grpo.builtin_rewards import BUILTIN_REWARDS


class RewardError(PolyrailError):
    pass


class Reward(NamedTuple):
    name: str
    function: Callable[..., Any]
    weight: float

    def __call__(self, arguments: dict[str, Any], runner: asyncio.Runner) -> list[float | None]:
        """As in TRL, None means that the reward does not apply to an answer."""
        accepted = inspect.signature(self.function).parameters
        if not any(one.kind is one.VAR_KEYWORD for one in accepted.values()):
            arguments = {name: value for name, value in arguments.items() if name in accepted}
        try:
            values = self.function(**arguments)
            return _numbers(runner.run(values) if inspect.iscoroutine(values) else values)
        except RewardError:
            raise
        except (Exception, SystemExit) as error:
            raise RewardError(f"raised {_described(error)}") from error


class Rewards:
    def __init__(self, names: Sequence[str], weights: Sequence[float]) -> None:
        pairs = zip(names, weights or [1] * len(names), strict=True)
        self._each = [Reward(name.rpartition(":")[2], _load(name), x) for name, x in pairs]
        if len({one.name for one in self._each}) < len(names):
            raise OptionError("Two rewards have the same name. Rename one of the functions.")
        # One event loop serves all calls, since a client or a semaphore is bound to its first.
        self._runner = asyncio.Runner()

    def close(self) -> None:
        self._runner.close()

    def __call__(
        self, prompt: Prompt, answers: Sequence[Output], step: int, steps: int
    ) -> tuple[list[float], dict[str, list[float | None]]]:
        """Each answer's weighted sum, and each reward's own values."""
        count, by_name = len(answers), {}
        for reward in self._each:
            arguments = _arguments(prompt, answers)
            arguments["trainer_state"] = SimpleNamespace(global_step=step - 1, max_steps=steps)
            try:
                if len(values := reward(arguments, self._runner)) != count:
                    raise RewardError(f"returned {len(values)} values for {count} answers")
            except RewardError as error:
                raise RewardError(
                    f"The reward {reward.name} {error}, for {prompt.place}."
                ) from error
            by_name[reward.name] = values
        totals = []
        for at in range(count):
            terms = [(one.weight, by_name[one.name][at]) for one in self._each]
            if all(value is None for _, value in terms):
                raise RewardError(f"Every reward returned None, for {prompt.place}.")
            totals.append(sum(weight * (value or 0) for weight, value in terms))
        return totals, by_name


def _arguments(prompt: Prompt, answers: Sequence[Output]) -> dict[str, Any]:
    completions: list[Any] = [answer.text for answer in answers]
    if not isinstance(prompt.written, str):
        completions = [[{"role": "assistant", "content": text}] for text in completions]
    repeated = {**prompt.columns, "prompts": prompt.written}
    return {name: [value] * len(answers) for name, value in repeated.items()} | {
        "completions": completions,
        "completion_ids": [list(answer.token_ids) for answer in answers],
    }


def _numbers(values: Any) -> list[float | None]:
    try:
        if isinstance(values, str | dict):
            raise TypeError
        numbers = [None if value is None else float(value) for value in values]
    except (TypeError, ValueError):
        raise RewardError(f"returned {values!r:.60}, and not a list of numbers") from None
    if bad := [value for value in numbers if value is not None and not math.isfinite(value)]:
        raise RewardError(f"returned {bad[0]}")
    return numbers


def _load(name: str) -> Callable[..., Any]:
    file, colon, function = name.rpartition(":")
    if not colon:
        if name not in BUILTIN_REWARDS:
            raise OptionError(
                f"There is no reward {name!r}. Give FILE.py:FUNCTION, or one of "
                f"{', '.join(BUILTIN_REWARDS)}."
            )
        return BUILTIN_REWARDS[name]
    if not (path := Path(file)).is_file():
        raise OptionError(f"The reward's file {file} does not exist.")
    members = vars(_module(path, path.read_bytes()))
    if not callable(found := members.get(function)):
        known = [key for key, one in members.items() if inspect.isfunction(one)]
        raise OptionError(f"{file} has no function {function!r}. {suggest(function, known)}")
    return found  # type: ignore[no-any-return]


@cache
def _module(path: Path, source: bytes) -> ModuleType:
    """Runs a file once, however many rewards it has. As a script can, it imports its neighbours."""
    name = f"polyrail_rewards_{path.stem}"
    if (spec := spec_from_file_location(name, path)) is None:
        raise OptionError(f"The reward's file {path} must end in .py.")
    sys.modules[name] = module = module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise OptionError(f"Importing {path} raised {_described(error)}.") from error
    return module


def _described(error: BaseException) -> str:
    """Names the line of the user's code, since the command prints no traceback."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    frames = [frame for frame in frames if Path(frame.filename).parent.name != "asyncio"]
    theirs = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
    return f"{type(error).__name__} ({first_line(error)}){place}"
