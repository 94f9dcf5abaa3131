"""Each fused schedule, on the paths that random programs seldom take."""

import random

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlxpool
from mlxpool import avg_pool2d, max_pool2d
from mlxpool.fusion.graph import transforms
from mlxpool.schedules.fused.chain import Chained
from mlxpool.schedules.fused.sweep import Sweeping
from tests.conftest import GPU
from tests.fusion.programs import assert_same, values
from tests.fusion.test_function import assert_trains_alike
from tests.spy import launches
from tests.variant_cases import LAST, VARIANTS, variant_case

pytestmark = pytest.mark.usefixtures("uncompiled")


def arrays(*shapes, dtype=mx.float16):
    """The first has a NaN and infinities."""
    rng = random.Random(2)
    return [values(rng, shape, dtype, special=not i) for i, shape in enumerate(shapes)]


def shifted(x):
    """The same values, starting between vector boundaries."""
    longer = mx.concatenate([x.flatten()[:1], x.flatten()])
    mx.eval(longer)
    return longer[1:].reshape(x.shape)


def check(kernels, task, function, operands, forced=None):
    with launches(kernels, forced and {task: forced}) as ran:
        assert_same(function, operands, gradients=False)
        for moved in range(len(operands)):
            skewed = [shifted(x) if i == moved else x for i, x in enumerate(operands)]
            assert_same(function, skewed, gradients=False)
    assert task in ran


def statistics(x, scale):
    y = nn.silu(x * scale)
    return mx.concatenate([y.mean(1), y.std(1), y.max(1), y.min(1)], -1)


@pytest.mark.parametrize("choice", [None, Sweeping(64, 8, 3, 5, 4, 2)], ids=["default", "parts"])
def test_sweep(choice, kernels):
    check(kernels, "sweep", statistics, arrays((3, 70, 24), (24,)), choice)


def test_sweep_along_the_last_axis(kernels):
    x, mask = arrays((2, 3, 200), (2, 1, 200), dtype=mx.bfloat16)
    check(kernels, "sweep", lambda x, m: mx.where(m, x, 0).var(-1, ddof=1), [x, mask > 0])


@pytest.mark.parametrize("task", ["sweep", "chain"])
def test_a_half_precision_step_may_lead_to_a_float32_result(task, kernels):
    """The first-use check has to allow for the rounding of the narrower type."""

    def block(x, gain):
        y = mx.sigmoid(x.astype(mx.float16)) * gain
        return y.max(1) if task == "sweep" else mx.concatenate([y, max_pool2d(y, 3, 1, 1)], -1)

    x, gain = arrays((1,), (1, 6, 6, 8), dtype=mx.float32)[1], mx.linspace(1, 2, 8)
    with launches(kernels) as ran:
        y = mlxpool.fuse(block)(x, gain)
    with mlxpool.use_backend("mlx"):
        assert mx.allclose(y, block(x, gain), 2e-3).item()
    assert task in ran


def test_a_variance_far_from_zero_keeps_its_digits(kernels):
    (x,) = arrays((1,), (2, 64, 8), dtype=mx.float32)[1:]
    with launches(kernels):
        variance = mlxpool.fuse(lambda x: x.var(1))(x + 4096)
    assert mx.allclose(variance, x.var(1), rtol=2e-3)


def sppf(x, bias):
    parts = [x + bias]
    for _ in range(3):
        parts.append(max_pool2d(parts[-1], 5, 1, 2))
    return mx.concatenate(parts, -1)


def mixed(x):
    def peak(x, size):
        return max_pool2d(x, size, 1, "same", layout="channels_first")

    mean = avg_pool2d(peak(x, 2), 3, 1, 1, count_include_pad=False, layout="channels_first")
    return mx.concatenate([peak(x, (5, 4)), mean, peak(x, 2)], 1)


@pytest.mark.parametrize(("plane", "bands"), [((9, 7), 1), ((31, 35), 3)], ids=["one box", "many"])
def test_chain(plane, bands, kernels):
    check(kernels, "chain", sppf, arrays((3, *plane, 32), (32,)), Chained(48, 8, 2, bands))


def spp(x):
    return mx.concatenate([x, *(max_pool2d(x, size, 1, size // 2) for size in (5, 9, 13))], -1)


def winners(x):
    def peak(x, size):
        return max_pool2d(x, size, 1, "same", layout="channels_first")

    least = mlxpool.min_pool2d(peak(x, 2), (3, 1), 1, "same", layout="channels_first")
    return mx.concatenate(
        [peak(x, (7, 4)), least, peak(x, 2), peak(x, (12, 7)), peak(x, (1, 5))], 1
    )


@pytest.mark.parametrize("keeps", [False, True], ids=["taps found again", "taps kept"])
@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "choice"),
    [
        (sppf, [(3, 9, 7, 8), (8,)], mx.float16, None),
        (sppf, [(1, 31, 35, 8), (8,)], mx.float16, Chained(48, 4, 2, 3)),
        (sppf, [(1, 530, 3, 1), (1,)], mx.bfloat16, Chained(32)),
        (spp, [(1, 31, 35, 4)], mx.float16, Chained(48, 2, 2, 3)),
        (winners, [(2, 3, 12, 19)], mx.float32, None),
    ],
    ids=["one box", "many", "more rows than taps can number", "nested windows", "uneven windows"],
)
def test_the_gradient_of_a_chain(function, shapes, dtype, choice, keeps, kernels, request):
    if keeps:
        request.getfixturevalue("saving")
    with launches(kernels, choice and {"chain": choice, "chaingradient": choice}) as ran:
        assert_same(function, arrays(*shapes, dtype=dtype))
    assert "chaingradient" in ran and "spread" not in ran


def test_chain_of_several_kinds_channels_first(kernels):
    check(kernels, "chain", mixed, arrays((2, 3, 11, 10), dtype=mx.float32))


def test_convolution(kernels):
    def stem(x, weight, bias):
        return max_pool2d(nn.relu(mx.conv2d(x, weight, (2, 1), 1) + bias), 3, 2, 1)

    x, weight, bias = arrays((1,), (2, 11, 13, 1), (8, 3, 3, 1), (8,))[1:]
    check(kernels, "convolved", stem, [x, weight, bias])


def test_depthwise_convolution(kernels):
    def block(x, weight):
        return avg_pool2d(mx.conv2d(x, weight, 1, 2, 2, groups=8), 2, ceil_mode=True) * 2

    check(kernels, "convolved", block, arrays((2, 7, 9, 8), (8, 3, 3, 1), dtype=mx.float32))


def test_load_and_store(kernels):
    def peaks(x, scale):
        heat = mx.sigmoid(x * scale)
        return heat == max_pool2d(heat, 3, 1, 1)

    check(kernels, "pool", peaks, arrays((2, 9, 10, 8), (8,)))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_pair_of_pools(name, kernels):
    dtype = {"vector": mx.bfloat16, "staged-1d": mx.bfloat16, "direct": mx.float32}.get(
        name, mx.float16
    )
    (peak, forced), (mean, _) = variant_case(name, "max", dtype), variant_case(name, "avg")
    # A maximum and an average have a state of twice the size.
    is_small = "dilation" in peak.options or name.startswith(("staged", "separable"))
    other = (lambda x: peak(-x)) if is_small else mean
    with launches(kernels, {"pool": forced["pool"]}) as ran:
        explanation = assert_same(lambda x: peak(x) + other(x), [peak.input()], gradients=False)
    assert ran and len(explanation.kernels) == 1


@pytest.mark.parametrize("name", [name for name in VARIANTS if LAST in VARIANTS[name]])
def test_a_slice_is_read_in_place(name, kernels, monkeypatch):
    monkeypatch.setattr(transforms, "SECTOR", 0)  # however few its channels
    case, forced = variant_case(name, "max")
    batch, first, *others, channels = case.input().shape
    spare, skipped = (8, 8) if channels % 8 == 0 else (3, 1)
    (x,) = arrays((batch, 2 * first + 1, *(size + 1 for size in others), channels + spare))
    spatial = (slice(1, None, 2), *[slice(-1)] * len(others))
    is_global = case.options == {"output_size": 1}
    cut = (..., *(() if is_global else spatial), slice(skipped, skipped + channels))
    with launches(kernels, {"pool": forced["pool"]}) as ran:
        explanation = assert_same(lambda x: case(x[cut]), [x], gradients=False)
    assert ran and not explanation.left_out


def test_a_sweep_reads_slices_in_place(kernels):
    def gated(x):
        return (x[:, 1:, :16] * mx.sigmoid(x[:, :-1, 19:35])).mean(1), x[::2, ::3].max(1)

    operands = arrays((3, 70, 40))
    check(kernels, "sweep", gated, operands)
    with launches(kernels):
        assert not assert_same(gated, operands).left_out


def test_an_integer_image(kernels):
    image = (mx.arange(2 * 8 * 8 * 3) % 251).astype(mx.uint8).reshape(2, 8, 8, 3)
    mean = mx.array([0.4, 0.5, 0.6])
    check(kernels, "pool", lambda x, mean: avg_pool2d(x / 255 - mean, 2), [image, mean])


@pytest.mark.skipif(not GPU, reason="the emulator would compile for a minute")
@pytest.mark.parametrize("compiled", [False, True])
def test_training_ends_with_the_same_weights(compiled, kernels):
    mx.enable_compile()
    with launches(kernels) as ran:
        assert_trains_alike(compiled)
    assert {"convolved", "sweep", "pool"} <= ran.keys()
