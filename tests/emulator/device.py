"""The ways in which GPUs differ, as far as the emulator models them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple


class Device(NamedTuple):
    # Section 8.1 of the specification allows it.
    flushes_subnormals: bool = True
    # A virtual machine's GPU may lack SIMD-group functions.
    has_simd: bool = True
    # A real GPU reports no stray access, race or unwritten result: it only gives wrong values.
    reports_faults: bool = True
    # No Mac does: this is CUDA's rule, and CUDA's path through a kernel. See alignment.py.
    needs_alignment: bool = False


# A launch runs on the thread that evaluates it.
_current = ContextVar("device", default=Device())  # noqa: B039 (a tuple)
current = _current.get


@contextlib.contextmanager
def emulating(device: Device) -> Iterator[None]:
    """Kernels that are evaluated inside run on `device`."""
    token = _current.set(device)
    try:
        yield
    finally:
        _current.reset(token)


def needing_alignment() -> contextlib.AbstractContextManager[None]:
    return emulating(current()._replace(needs_alignment=True))
