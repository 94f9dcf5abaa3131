"""Fused equals unfused, in values and gradients, with NaN, infinities, padding and views.

MLXPOOL_PROGRAMS says how many programs each test draws, and MLXPOOL_SEED the first one's seed.
"""

import contextlib
import itertools
import os

import mlx.core as mx
import pytest

from tests import emulator
from tests.conftest import GPU
from tests.fusion.programs import RandomProgram, assert_same
from tests.spy import launches
from tests.views import VIEWS

pytestmark = pytest.mark.usefixtures("uncompiled")


def seeds(usual):
    first = int(os.environ.get("MLXPOOL_SEED", 0))
    return range(first, first + int(os.environ.get("MLXPOOL_PROGRAMS", usual)))


@pytest.fixture
def exact_buffers():
    """A buffer that MLX reuses may be larger than its array, hiding an overrun from a sanitizer."""
    limit = mx.set_cache_limit(0)
    yield
    mx.set_cache_limit(limit)


def test_programs_draw_every_view():
    drawn = {view for seed in range(100) for view in RandomProgram(seed).views}
    assert drawn == set(itertools.product(VIEWS, (False, True)))


@pytest.mark.parametrize("seed", seeds(100))
def test_the_cut_graph_is_equal(seed, rehearsal, request):
    if seed % 2:
        request.getfixturevalue("saving")
    program = RandomProgram(seed)
    assert_same(program.function, program.arrays)


# The emulator takes seconds to compile a kernel.
@pytest.mark.parametrize("seed", seeds(120 if GPU else 8))
def test_the_kernels_are_equal(seed, kernels, exact_buffers):
    program, ran = RandomProgram(seed), []
    rule = emulator.needing_alignment() if seed % 2 else contextlib.nullcontext()
    with rule, launches(kernels, log=ran):
        explanation = assert_same(program.function, program.arrays)
    assert {kernel.how.variant for kernel in explanation.kernels} <= {c.variant for c in ran}
