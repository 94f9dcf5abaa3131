"""Counts the work of schedules that visit each result's source cells in a loop."""

import math

from mlxpool.core.job import WindowJob
from mlxpool.core.windows.axes import Adaptive, Axis
from mlxpool.schedules import cost
from mlxpool.schedules.cost import Work

_AXIS_SETUP, _STEP_SETUP = 25, 12


def visits(job: WindowJob, axis: Axis) -> float:
    """Source cells for a result along one axis. A SIMD group waits for its longest loop."""
    if not job.backward:
        return axis.taps
    if isinstance(axis, Adaptive):
        return (axis.overlap + (axis.size + axis.out - math.gcd(*axis)) / axis.size) / 2
    return axis.holding(1)


def looping(job: WindowJob, width: int, together: int, batch: int = 1, items: int = 1) -> Work:
    """A thread takes `together` results that share a loop, and `items` such sets side by side."""
    channels, (depth, height, row) = job.windows.channels, job.dhw
    rows = visits(job, depth) * visits(job, height)
    steps = rows * math.ceil(visits(job, row) / batch) * items
    loads, results = steps * batch * together, together * items
    threads = math.prod(job.target_shape) / (width * results)
    step = items * channels * job.source_size(row) / job.target_size(row)
    read_sizes, write_sizes = cost.sizes(job)
    reads = [
        cost.access(width * size, channels // width, step * size, False) for size in read_sizes
    ]
    writes = [cost.access(width * items * size, 32, 0) for size in write_sizes]
    source_bytes, target_bytes = cost.traffic(job)
    outer = math.prod(job.target_size(axis) / job.source_size(axis) for axis in (depth, height))
    # Neighbouring rows share a group, and so the first cache, only if they are short.
    sharing = min(max(256 * width / (job.target_size(row) * channels), 1), max(rows * outer, 1))
    # A cell that a neighbour has fetched comes from the first cache.
    fetching = steps * together * source_bytes / (threads * loads * width * sum(read_sizes))
    loading = together * (2 * len(reads) + batch * max(width * sum(read_sizes) / 4, 1))
    work = Work(
        threads,
        cost.touched_bytes(job),
        source_bytes * rows * outer / sharing + target_bytes,
        setup=items * _AXIS_SETUP * (1 + len(job.axes)) + steps * _STEP_SETUP + 2 * results,
        arithmetic=cost.arithmetic(job, width, loads, loads, results),
        waits=max(min(rows, fetching), 1) + steps / 8,
        registers=cost.state_registers(job, results * width) + loading,
    )
    work = work.reading(loads, reads).writing(together, writes)
    # Results that share a loop step their addresses from one another's.
    return work._replace(accesses=work.accesses * (together + 1) / (2 * together))
