"""Masks as weights, and what the pools over sequences take from other libraries."""

import math
import pickle

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlxpool
from mlxpool import nn, reference
from mlxpool.api.sequences import MASKED_MODES
from tests.comparing import assert_close, assert_matches_reference, normal

TOKENS = np.float32([[[2], [8], [50], [4]]] * 3)
MASK = np.float32([[1, 1, 0, 0], [0, 1, 1, 1], [1, 0.5, 0, 0]])
# From sentence-transformers 6.3. Its last token is that of the greatest weight, so that takes no
# fractions here.
THEIRS = {
    "mean": [5, 20.666666, 4],
    "max": [8, 50, 8],
    "cls": [2, 8, 2],
    "lasttoken": [8, 4],
    "weightedmean": [6, 20, 5],
    "mean_sqrt_len_tokens": [7.071068, 35.795719, 4.898979],
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("mode", THEIRS)
def test_the_modes_of_sentence_transformers(backend, mode):
    y = nn.MaskedPool(mode)(mx.array(TOKENS), mx.array(MASK))
    assert_close(y[: len(THEIRS[mode]), 0], THEIRS[mode])


def test_weightedmean_does_not_depend_on_how_a_sequence_is_padded():
    x = mx.array(TOKENS)
    left = mlxpool.masked_pool(x, lengths=[3, 0, 4], padding_side="left", mode="weightedmean")
    assert_close(left[:, 0], [20, 0, 18.4])
    assert mlxpool.masked_pool(x[:1, 1:], mode="weightedmean").item() == 20


def test_weights_may_be_whole_or_add_up_to_less_than_one(backend):
    x = mx.array(TOKENS[:1])
    assert mlxpool.masked_pool(x, mx.array([[2, 1, 0, 0]])).item() == 4
    assert mlxpool.masked_pool(x, [[0.02, 0.01, 0, 0]]).item() == pytest.approx(4)


@pytest.mark.parametrize("mode", ["sum", "mean", "mean_sqrt_len", "weighted_mean"])
def test_a_mask_of_floats_gets_a_gradient_except_on_the_padding(backend, mode):
    given = torch.tensor(MASK, requires_grad=True)
    weights = given * torch.arange(1, 5) if mode == "weighted_mean" else given
    divisor = weights.sum(1) ** {"sum": 0, "mean_sqrt_len": 0.5}.get(mode, 1)
    ((weights * torch.tensor(TOKENS[..., 0])).sum(1) / divisor).sum().backward()
    gradient = mx.grad(lambda mask: mlxpool.masked_pool(mx.array(TOKENS), mask, mode=mode).sum())
    assert_close(gradient(mx.array(MASK)), given.grad.numpy() * (MASK != 0))


@pytest.mark.parametrize("wrong", [-math.inf, -1e9, -1, math.nan])
@pytest.mark.parametrize("host", [list, np.array])
def test_a_negative_weight_on_the_host_is_an_error(wrong, host):
    x, mask = mx.array([[[1.0], [3], [99]]]), host([[0, 0, wrong]])
    with pytest.raises(ValueError, match=f"mask must hold .*{wrong}.*additive.*mask == 0"):
        mlxpool.masked_pool(x, mask)
    with pytest.raises(ValueError, match="weights must hold weights of 0 or more"):
        mlxpool.stats_pool(x, weights=mask)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_negative_weight_on_the_device_spoils_only_its_sequence(backend, rng, axis):
    mask = np.float32([[0] * 8 + [-np.inf], [1, 0.5] + [0] * 7, [1, np.nan] * 4 + [1], [-1] * 9])
    x = normal(rng, (4, 9, 2) if axis == 1 else (4, 2, 9))
    modes = MASKED_MODES if backend == "mlx" else ["mean", "max"]
    calls = [("masked_pool", {"mask": mask, "mode": mode}) for mode in modes]
    for name, options in [*calls, ("stats_pool", {"weights": mask})]:
        spoilt = np.isnan(getattr(reference, name)(x, axis=axis, **options))
        assert (spoilt == [[True], [False], [True], [True]]).all()
        assert_matches_reference(name, x, axis=axis, **options)


def test_a_negative_integer_or_weight_of_one_cell_gives_nan(backend):
    x = mx.ones((1, 3, 2))
    assert mx.isnan(mlxpool.masked_pool(x, mx.array([[1, -1, 1]]))).all()
    y = mlxpool.stats_pool(x, weights=mx.array([[[1.0, 1], [1, -1], [1, 1]]]))
    assert_close(y, [[1, math.nan, 0, math.nan]])


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_segments_of_integers_are_exact(backend, rng, dtype):
    limits, offsets = np.iinfo(dtype), [1, 3, 3, 10, 39]
    near = [limits.min, limits.max - 3, limits.max // 3, max(limits.min, -2)]
    x = np.array(near, dtype)[rng.integers(0, 4, (40, 4))] + rng.integers(0, 4, (40, 4), dtype)
    for mode in ("max", "min"):
        values, winners = mlxpool.segment_pool(mx.array(x), offsets, mode, return_indices=True)
        wanted, places = reference.segment_pool(x, offsets, mode, return_indices=True)
        assert values.dtype == mx.array(x).dtype and values.tolist() == wanted.tolist()
        assert winners.tolist() == places.tolist()
        assert values[2].tolist() == getattr(x[3:10], mode)(0).tolist()


def test_the_sum_of_a_long_sequence_does_not_drift_on_a_cpu():
    with mx.stream(mx.cpu):
        x = mx.full((1, 300_007, 2), 0.1)
        pooled = [mlxpool.masked_pool(x), mlxpool.softmax_pool(x, x), mlxpool.gem_pool(x, 1)]
        pooled.append(mlxpool.stats_pool(x.at[:, 0].add(1e-1))[:, :2])
        for y in pooled:
            np.testing.assert_allclose(np.array(y), 0.1, 3e-5)


def test_a_layout_says_where_the_tokens_are(rng):
    x = normal(rng, (2, 5, 3))
    first = np.ascontiguousarray(x.swapaxes(1, 2))
    for module, array in ((mlxpool, mx.array), (reference, np.asarray)):
        for pool in (module.masked_pool, module.stats_pool):
            assert_close(pool(array(first), layout="channels_first"), pool(array(x)))
            assert_close(pool(array(x), layout="NLC"), pool(array(x)))
        packed = module.segment_pool(array(x[0]), [0, 2, 5])
        assert_close(module.segment_pool(array(x[0]), [0, 2, 5], layout="channels_last"), packed)
        assert_close(module.segment_pool(array(first[0]), [0, 2, 5], layout="NCL").T, packed)
        assert_close(module.segment_pool(array(x), [0, 2, 5], layout="NLC")[0], packed)
        for pool in (module.scatter_pool, module.scatter_softmax):
            grouped = pool(array(x[0]), ids := [1, 0, 1, -1, 0], 2)
            assert_close(pool(array(x), ids, 2, layout="NLC")[0], grouped)
            assert_close(pool(array(first), [ids, ids], 2, layout="NCL")[0].T, grouped)
        weighted = module.softmax_pool(array(first), array(first), 2, layout="channels_first")
        assert_close(weighted.swapaxes(1, 2), module.softmax_pool(array(x), array(x), 2))
    assert nn.StatsPool(layout="channels_first")(mx.array(first)).shape == (2, 6)
    with pytest.raises(ValueError, match="axis is 1, but layout 'NCL' has the channels"):
        mlxpool.masked_pool(mx.array(first), axis=1, layout="NCL")
    with pytest.raises(ValueError, match="give axis"):
        mlxpool.stats_pool(mx.ones((2, 3, 4, 5)), layout="channels_first")


@pytest.mark.parametrize("option", ["eps", "min_variance"])
def test_attentive_statistics_as_speaker_models_take_them(backend, rng, option):
    x = normal(rng, (2, 4, 9)) * np.float32([[0], [0.1], [1], [3]])
    scores = normal(rng, x.shape)
    given = [torch.tensor(each, requires_grad=True) for each in (x, scores)]
    attention = given[1].softmax(2)
    mean = (attention * given[0]).sum(2)
    variance = (attention * (given[0] - mean[..., None]) ** 2).sum(2)
    wanted = torch.cat(
        [mean, (variance + 0.1 if option == "eps" else variance.clamp(0.1)).sqrt()], 1
    )
    wanted.sum().backward()
    options = {"correction": 0, "layout": "channels_first", option: 0.1}

    def pool(x, scores):
        return nn.StatsPool(**options)(x, weights=mx.softmax(scores, 2))

    (y,), gradients = mx.vjp(pool, [mx.array(x), mx.array(scores)], [mx.ones((2, 8))])
    assert_close(y, wanted.detach())
    for ours, theirs in zip(gradients, given, strict=True):
        assert_close(ours, theirs.grad)
    assert_matches_reference("stats_pool", x, weights=attention.detach().numpy(), **options)
    for empty in (mlxpool.stats_pool(mx.ones((1, n, 1)), [0], **{option: 4}) for n in (0, 3)):
        assert empty.tolist() == [[0, 2]]


def test_layers_that_were_pickled_with_fewer_options_still_run():
    masked, segment, statistics = pickle.loads(
        b"\x80\x02](cmlxpool.nn.sequences\nMaskedPool\n)\x81}(X\x08\x00\x00\x00_no_gradq\x00"
        b"c__builtin__\nset\nq\x01]\x85RX\t\x00\x00\x00_trainingq\x02\x88X\x04\x00\x00\x00modeq\x03"
        b"X\x03\x00\x00\x00maxX\x04\x00\x00\x00axisq\x04K\x02X\x0c\x00\x00\x00padding_sideq\x05"
        b"X\x05\x00\x00\x00rightq\x06ubcmlxpool.nn.sequences\nSegmentPool\n)\x81}(h\x00h\x01]\x85R"
        b"h\x02\x88h\x03X\x03\x00\x00\x00sumh\x04K\x00X\x0e\x00\x00\x00return_indices\x89ub"
        b"cmlxpool.nn.sequences\nStatsPool\n)\x81}(h\x00h\x01]\x85Rh\x02\x88"
        b"X\n\x00\x00\x00correctionK\x00h\x04K\x01h\x05h\x06ube."
    )
    x = mx.array([[[1.0], [3]]])
    assert masked(x).tolist() == [[1, 3]] and repr(masked) == "MaskedPool(mode='max', axis=2)"
    assert segment(x[0], [0, 2]).tolist() == [[4]]
    assert statistics(x).tolist() == [[2, 1]]


@pytest.mark.parametrize("shape", [(1, 5), (1, 5, 1)])
def test_one_row_of_weights_serves_the_whole_batch(shape):
    x, row = normal(np.random.default_rng(0), (3, 5, 8)), np.array([0, 1, 2, 0.5, 0], np.float32)
    mean = (x * row[:, None]).sum(1) / row.sum()
    assert_close(mlxpool.masked_pool(mx.array(x), mx.array(row).reshape(shape)), mean)
    assert_matches_reference("masked_pool", x, row.reshape(shape))
    assert_matches_reference("stats_pool", x, weights=row.reshape(shape))
