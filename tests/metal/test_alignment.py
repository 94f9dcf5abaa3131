"""Any operand may be a slice that starts between vector boundaries, where CUDA cannot load from.

In the emulator, tests/mac.py also tries every kernel of every other test in that way.
"""

import random

import mlx.core as mx
import pytest

import mlxpool
from mlxpool.core.launch import Kernel
from mlxpool.metal import launcher, source
from mlxpool.schedules.tables import NVIDIA
from tests import catalogue, emulator
from tests.comparing import assert_close
from tests.fusion.programs import values
from tests.spy import launches
from tests.views import misaligned

WITH_VECTORS = Kernel("", ("common/vectors",), "", "", "", (), (), (), (), False, 0, 1)
X = (2, 12, 10, 16)
# Each has the shapes of its operands, and the variant that has to run.
BLOCKS = {
    "load": (lambda x, s: mlxpool.adaptive_avg_pool2d(x * s, (3, 5)), [X, (16,)], "reduce"),
    "store": (
        lambda x, s: mlxpool.adaptive_avg_pool2d(x, (3, 5)) * s,
        [X, (2, 3, 5, 16)],
        "reduce",
    ),
    "tiles": (lambda x, s: mlxpool.max_pool2d(x * s, 2), [X, (2, 1, 1, 16)], "vector"),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_fused_operand_may_be_misaligned(kernels, name):
    function, shapes, variant = BLOCKS[name]
    arrays = [values(random.Random(0), shape, mx.float32) for shape in shapes]
    with mlxpool.use_backend("mlx"):
        wanted = function(*arrays)
    fused = mlxpool.fuse(function)
    for place in range(len(arrays)):
        given = [misaligned(x) if i == place else x for i, x in enumerate(arrays)]
        with emulator.needing_alignment(), launches(kernels) as ran:
            assert_close(fused(*given), wanted)
        assert [choice.variant for choice in ran.values()] == [variant]


def test_a_mask_need_not_start_where_its_tokens_do(kernels):
    """One byte for each token, and one row for several of the source's, which no vector divides."""
    rng = random.Random(0)
    x, mask = values(rng, (2, 3, 45), mx.float16), values(rng, (2, 45), mx.float32) > -1
    with mlxpool.use_backend("mlx"):
        wanted = mlxpool.masked_pool(x, mask, axis=2)
    for given in ((x, mask), (misaligned(x), mask), (x, misaligned(mask))):
        with emulator.needing_alignment(), launches(kernels) as ran:
            assert_close(mlxpool.masked_pool(*given, axis=2), wanted)
        assert ran["run"].width > 1


@pytest.mark.emulated
@pytest.mark.parametrize(
    "access",
    [
        "y[0] = pool_get(pool_load_aligned<4>(x + 2), 0);",
        "pool_store(y + 1, pool_splat<2>(x[0]));",
        "threadgroup float stage[8]; pool_copy_chunk(stage + 1, x); y[0] = stage[1];",
        "threadgroup float stage[8]; pool_copy_chunk(stage, x + 3); y[0] = stage[0];",
    ],
)
def test_the_emulator_holds_every_kind_of_wide_access_to_cudas_rule(access):
    header = source.header(WITH_VECTORS, source.kernel_file)
    kernel = emulator.metal_kernel("wide", ["x"], ["y"], access, header)
    one = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1), "init_value": 0}

    def run(x):
        return kernel(inputs=[x], output_shapes=[(8,)], output_dtypes=[x.dtype], **one)[0]

    assert run(misaligned(mx.ones(16), 1)).max().item() == 1  # Metal has no such rule
    with pytest.raises(RuntimeError, match="misaligned address on CUDA"):
        mx.eval(run(mx.ones(16)))


def test_a_sum_along_odd_rows_is_not_taken_for_a_race(kernels):
    """Metal and CUDA start such a row's chunks at different cells, so they round differently."""
    x = mx.sin(mx.arange(12 * 169)).reshape(3, 4, 13, 13)
    with launches(kernels) as ran:
        y = mlxpool.gem_pool(x, layout="channels_first")
    with mlxpool.use_backend("mlx"):
        assert_close(y, mlxpool.gem_pool(x, layout="channels_first"))
    assert ran


@pytest.mark.emulated
def test_sixteen_bit_lanes_load_in_pairs_unless_a_slice_starts_within_one(emulated_metal):
    x = values(random.Random(0), X, mx.float16)
    (problem,) = catalogue.posed(lambda x: mlxpool.max_pool2d(x, 2), x, gradients=False)
    (launch,) = next(catalogue.plans(problem, emulated_metal.table)).plan.launches
    with mlxpool.use_backend("mlx"):
        wanted = mlxpool.max_pool2d(x, 2)
    definition = launcher.definition(launch.kernel)
    unwary = {**definition, "source": definition["source"].replace("if (0 |", "if (false) if (0 |")}

    def run(text, offset):
        kernel = launcher.bound(emulator.metal_kernel(**text), launch)
        return kernel([misaligned(x, offset)], mx.cpu)[0]

    for text, offset in ((definition, 1), (unwary, 2)):
        assert_close(run(text, offset), wanted)
    with pytest.raises(RuntimeError, match="misaligned"):
        mx.eval(run(unwary, 1))


@pytest.mark.parametrize(
    ("pool", "shape", "tested"),
    [
        (mlxpool.fuse(lambda x, scale: mlxpool.max_pool2d(x * scale, 2)), (), 1),
        (mlxpool.fuse(lambda x, scale: mlxpool.max_pool2d(x * scale, 2)), (8,), 2),
        (mlxpool.gem_pool, (1,), 1),
    ],
)
def test_a_scalar_may_lie_anywhere_without_slowing_a_kernel(pool, shape, tested):
    problem, *_ = catalogue.posed(pool, mx.zeros((2, 8, 8, 8)), mx.ones(shape), gradients=False)
    [launch] = next(catalogue.plans(problem, NVIDIA)).plan.launches
    assert source.must_be_wary(launch.kernel).count("misalignment") == tested
