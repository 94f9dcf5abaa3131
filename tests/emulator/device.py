"""The ways in which Macs differ, as far as the emulator models them."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple


class Device(NamedTuple):
    # Section 8.1 of the specification allows it.
    flushes_subnormals: bool = True
    # A virtual machine's GPU may lack SIMD-group functions.
    has_simd: bool = True
    # A real GPU reports no stray access, race or unwritten result: it only gives wrong values.
    reports_faults: bool = True


current = Device()


@contextlib.contextmanager
def emulating(device: Device) -> Iterator[None]:
    """Kernels that are evaluated inside run on `device`."""
    global current
    previous, current = current, device
    try:
        yield
    finally:
        current = previous
