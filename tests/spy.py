"""Records which kernels really launch."""

from contextlib import contextmanager

from mlxpool.runtime import backends


@contextmanager
def launches(gpu, forced=None):
    """Pools strictly on `gpu`. Yields a dict that maps each task that launches to its choice."""
    copy, ran = gpu.strict(forced), {}
    select = copy.selection

    def spying(problem, task):
        selection = select(problem, task)

        def run(inputs):
            ran[task] = selection.plan.choice
            return selection.run(inputs)

        return selection._replace(run=run)

    copy.selection = spying
    with backends.using(copy):
        yield ran
