"""Records which kernels really launch."""

from contextlib import contextmanager

from mlxpool.runtime import backends


@contextmanager
def launches(gpu, forced=None, log=None):
    """Pools strictly on `gpu`. Yields a dict that maps each task that launches to its choice.

    That keeps only the last of each task. Every choice that launches is appended to `log`.
    """
    copy, ran = gpu.strict(forced), {}
    select = copy.selection

    def spying(problem, index):
        selection = select(problem, index)

        def run(inputs, stream):
            ran[problem.op.job(problem).task] = selection.choice
            if log is not None:
                log.append(selection.choice)
            return selection.run(inputs, stream)

        return selection._replace(run=run) if selection.run else selection

    copy.selection = spying
    with backends.using(copy):
        yield ran
