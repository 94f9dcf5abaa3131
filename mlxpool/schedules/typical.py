"""The job that stands for a class of large ones, for which the cost model then runs only once."""

import math
from dataclasses import replace

from mlxpool.core.job import Buffers, Spec, WindowJob
from mlxpool.core.windows.axes import Axis, Sliding

# Along a shorter axis, the choice turns on how tiles and zones happen to fit.
_LONG_AXIS = 256
_ALIGNMENT = 16  # elements: a sector of 16-bit values


def typical(job: WindowJob) -> WindowJob:
    """Long axes are rounded, and rows stay as aligned as they were. It depends on nothing else."""
    old = job.windows
    *outer, row = old.axes
    new = old._replace(
        axes=(*(_rounded(x, _ALIGNMENT) for x in outer), _rounded(row, old.channels))
    )
    shapes = {old.full_shape: new.full_shape, old.pooled_shape: new.pooled_shape}

    def resized(buffers: Buffers) -> Buffers:
        return tuple((name, Spec(shapes.get(x.shape, x.shape), x.dtype)) for name, x in buffers)

    reads, writes = resized(job.reads), resized(job.writes)
    return replace(job, windows=new, reads=reads, writes=writes)  # type: ignore[arg-type]


def _rounded(axis: Axis, channels: int) -> Axis:
    if not isinstance(axis, Sliding) or axis.size < _LONG_AXIS or axis.out < 2 * _ALIGNMENT:
        return axis
    if axis.before + axis.after > axis.size:  # fewer windows could leave it no cells
        return axis

    def alignment(size: int, out: int) -> list[int]:
        return [math.gcd(cells * channels, _ALIGNMENT) for cells in (size, out)]

    step = 1 << axis.out.bit_length() - 2
    least = (axis.out + step // 2) // step * step
    slack = axis.size - axis.out * axis.stride
    # Cells that no window reaches matter only to the alignment.
    unused = (axis.size + axis.before + axis.after - axis.span) % axis.stride
    wanted = alignment(axis.size, axis.out)
    for out in range(least, least + _ALIGNMENT):
        for more in range(min(axis.stride, _ALIGNMENT)):
            if alignment(size := slack - unused + out * axis.stride + more, out) == wanted:
                return axis._replace(size=size, out=out)
    return axis
