"""The one place where tests reach inside an engine, for what its public API does not show."""


def loop_of(engine):
    return engine._loop


def runner_of(engine):
    return loop_of(engine).executor.runner


def graphs_of(engine):
    """The captured graphs, by size."""
    return runner_of(engine).graphs.by_size


def is_idle(engine):
    stats = engine.stats()
    return stats.free_blocks == stats.total_blocks and not loop_of(engine).busy
