"""Every kernel variant, forced, on the GPU or in the emulator."""

from dataclasses import replace

import mlx.core as mx
import pytest

import mlxpool
from mlxpool.schedules.builder import Builder
from mlxpool.schedules.windows.direct import Direct
from tests.cases import Case
from tests.spy import launches
from tests.variant_cases import EVEN, FIRST, LAST, VARIANTS, variant_case
from tests.views import misaligned


def check_without_nan(case):
    """Among special values, nearly every large window holds a NaN, which would hide a fault."""
    replace(case, values="normal").check_values()
    if case.is_max:
        replace(case, values="ties").check_indices()


def assert_all_ran(ran, forced, tasks):
    assert set(ran) == set(tasks)
    assert all(ran[task] == forced[task] for task in tasks if task in forced)


@pytest.mark.parametrize("name", VARIANTS)
def test_max(kernels, name, dtype=mx.float16):
    case, forced = variant_case(name, "max", dtype)
    with launches(kernels, forced) as ran:
        case.check_values()
        case.check_indices()
        case.check_gradient()
        case.check_values(misaligned(case.input()))
        case.check_indices(misaligned(case.input(), 3))
        check_without_nan(case)
    assert_all_ran(ran, forced, ["pool", "indices", "winners", "spread"])


@pytest.mark.parametrize("name", ["interleaved", "reduce-narrow", "staged-planes"])
def test_max_in_float32(kernels, name):
    """Its winners have a reducer of their own: 16-bit values share a word with their taps."""
    test_max(kernels, name, mx.float32)


@pytest.mark.parametrize("name", VARIANTS)
def test_average(kernels, name):
    case, forced = variant_case(name, "avg", mx.bfloat16)
    with launches(kernels, forced) as ran:
        case.check_values()
        case.check_gradient()
        case.check_values(misaligned(case.input(), 5))
        check_without_nan(case)
        cotangent, gradient = case.gradient(case.input())
        (_,), (shifted,) = mx.vjp(case, [case.input()], [misaligned(cotangent)])
    assert mx.allclose(shifted, gradient, atol=0.02).item()
    assert_all_ran(ran, forced, ["pool", "spread"])


@pytest.mark.parametrize("name", ["marching", "marching-staged"])
def test_a_marching_gradient_that_reads_the_input(kernels, name):
    shape, _, layout, forward, backward = VARIANTS[name]
    options = {"norm_type": 2, "kernel_size": (3, 2, 2), "stride": 1}
    forced = {"pool": forward, "spread": backward}
    with launches(kernels, forced) as ran:
        Case("lp_pool3d", shape, options, layout, mx.float16).check_gradient()
    assert ran == forced


@pytest.mark.parametrize(
    "name", ["direct", "vector", "chunked", "staged-patches", "reduce-sliding"]
)
def test_split_ties(kernels, name):
    case, forced = variant_case(name, "max")
    with launches(kernels, forced) as ran:
        case.check_gradient(ties="split")
        case.check_gradient(misaligned(case.input()), ties="split")
    assert_all_ran(ran, forced, ["pool", "ties", "spread"])


@pytest.mark.parametrize(
    "name", ["direct", "vector", "chunked", "staged-patches", "reduce-parts", "reduce-strips"]
)
def test_64_bit_offsets(kernels, name, monkeypatch):
    monkeypatch.setattr(Builder, "_needs_wide_index", lambda *_: True)
    case, forced = variant_case(name, "max")
    with launches(kernels, forced) as ran:
        case.check_values()
        case.check_gradient()
    assert_all_ran(ran, forced, ["pool", "winners", "spread"])


VIEWS = {
    "transposed": lambda x: mx.swapaxes(mx.contiguous(mx.swapaxes(x, 1, 3)), 1, 3),
    "broadcast": lambda x: mx.broadcast_to(x[:1, :, :1], x.shape),
    "reversed": lambda x: x[:, ::-1],
    "every-other": lambda x: mx.repeat(x, 2, axis=2)[:, :, ::2],
    "misaligned": misaligned,
}


@pytest.mark.parametrize("layout", [FIRST, LAST])
@pytest.mark.parametrize("forced", [None, {"pool": Direct(64)}], ids=["default", "direct"])
def test_views(kernels, forced, layout):
    case = Case("max_pool2d", (2, 8, 7, 16), EVEN, layout, mx.float16)
    with launches(kernels, forced) as ran:
        for view in VIEWS.values():
            case.check_values(view(case.input()))
        notes = mlxpool.explain(case, case.input()).notes
    assert (ran["pool"].variant == "direct") == bool(forced)
    in_place = forced and kernels.name == "metal"
    assert ("reads views in place" if in_place else "MLX copies a strided view first") in notes


@pytest.mark.parametrize(
    ("channels", "variant", "width"),
    [(1, "tiled", 1), (3, "tiled", 1), (6, "tiled", 1), (20, "vector", 4), (32, "vector", 8)],
)
def test_channel_counts(kernels, channels, variant, width):
    if variant == "tiled" and not kernels.table.stages_tiles:
        variant, width = "vector", 2 - channels % 2
    case = Case("max_pool2d", (2, channels, 9, 9), EVEN, LAST, mx.float16)
    with launches(kernels) as ran:
        case.check_values()
        case.check_values(misaligned(case.input()))
    assert (ran["pool"].variant, ran["pool"].vector_width) == (variant, width)
    assert mlxpool.explain(case, case.input()).vector_width == width


@pytest.mark.parametrize("forced", [None, {"pool": Direct(1)}], ids=["default", "direct"])
@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_inputs_of_fewer_than_8_elements(kernels, layout, forced):
    with launches(kernels, forced) as ran:
        for shape in [(1, 1, 1, 1), (1, 1, 2, 3), (2, 1, 1, 3)]:
            case = Case("max_pool2d", shape, EVEN, layout, mx.float16)
            case.check_values()
            case.check_values(case.input()[:, ::-1, ::-1])
            case.check_gradient()
    assert set(ran) == {"pool", "winners", "spread"}


def test_gradients_repeat_bit_for_bit(kernels):
    case = Case("avg_pool2d", (2, 8, 12, 12), {"kernel_size": 3, "stride": 1, "padding": 1})
    with launches(kernels) as ran:
        first, *others = (case.gradient(case.input())[1] for _ in range(3))
    assert "spread" in ran
    assert all(mx.array_equal(first, other).item() for other in others)
