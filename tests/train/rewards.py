"""A user's file of reward functions."""

import asyncio

CALLS, LOOPS = [], []


def low_bytes(completion_ids, **_):
    return [sum(token < 128 for token in ids) / len(ids) + ids[0] / 999 for ids in completion_ids]


def by_position(completions):
    return range(len(completions))


def constant(completions):
    return [0.1] * len(completions)


async def recorded(**arguments):
    CALLS.append(arguments)
    LOOPS.append(asyncio.get_running_loop())
    return [None, *range(1, len(arguments["completions"]))]


def faulty(completions, fault, trainer_state, **_):
    if trainer_state.global_step < 2 or not fault[0]:
        return range(len(completions))
    if fault[0] == "raise":
        raise KeyError("oops")
    return {"nan": [float("nan")] * len(completions), "short": [1], "none": None}[fault[0]]
