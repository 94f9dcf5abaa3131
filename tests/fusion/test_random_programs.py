"""Fused equals unfused, in values and gradients, with NaN, infinities and padding."""

import pytest

from tests.conftest import GPU
from tests.fusion.programs import RandomProgram, assert_same
from tests.spy import launches

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.mark.parametrize("seed", range(100))
def test_the_cut_graph_is_equal(seed, rehearsal, request):
    if seed % 2:
        request.getfixturevalue("saving")
    program = RandomProgram(seed)
    assert_same(program.function, program.arrays)


# The emulator takes seconds to compile a kernel.
@pytest.mark.parametrize("seed", range(120 if GPU else 12))
def test_the_kernels_are_equal(seed, kernels):
    program = RandomProgram(seed)
    with launches(kernels) as ran:
        explanation = assert_same(program.function, program.arrays)
    assert {kernel.how.variant for kernel in explanation.kernels} <= {
        c.variant for c in ran.values()
    }
