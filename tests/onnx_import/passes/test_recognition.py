"""The pools that PyTorch spells out as subgraphs run as pools, and `inspect` lists them."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch.nn.functional as F
from onnx import numpy_helper

from mlxpool.onnx import load
from mlxpool.tools.onnx.crosscheck import run_onnxruntime
from mlxpool.tools.onnx.inspection import inspect_model

from ..exports import exported, outputs_of
from ..support import assert_outputs, floats, ints, make_model, node, noise, pools_on_kernels

pytestmark = pytest.mark.xdist_group("exports")

X = np.abs(noise(2, 3, 6, 10, 8))


def both_exporters_write(volume):
    image, line = volume[:, :, 0], volume[:, :, 0, 0]
    return (
        F.lp_pool1d(line, 3, 2),
        F.lp_pool2d(image, 2, 3, 2, ceil_mode=True),
        F.lp_pool3d(volume, 1.5, 2),
        *F.max_pool2d(image, 3, 2, 1, return_indices=True),
        F.adaptive_avg_pool1d(line, 1),
        F.adaptive_avg_pool2d(image, 1),
        F.adaptive_max_pool3d(volume, 1),
    )


def only_the_newer_writes(volume):
    image, line = volume[:, :, 0], volume[:, :, 0, 0]
    return (
        F.max_unpool1d(*F.max_pool1d(line, 2, return_indices=True), 2),
        F.max_unpool2d(*F.max_pool2d(image, 3, 2, 1, return_indices=True), 3, 2, 1, (10, 8)),
        F.max_unpool3d(*F.max_pool3d(volume, 2, return_indices=True), 2),
        F.adaptive_avg_pool1d(line, 3),
        F.adaptive_avg_pool2d(image, (3, 5)),
        F.adaptive_avg_pool2d(image, (6, 3)),
    )


@pytest.fixture(scope="module")
def newer():
    return exported(only_the_newer_writes, X, dynamo=True)


def listed(proto):
    pools = inspect_model(proto, {}).pools
    assert all(pool.explanation for pool in pools)
    return Counter(pool.node.op_type for pool in pools)


@pytest.mark.parametrize("dynamo", [False, True])
def test_lp_pools_indices_and_global_pools(dynamo):
    if dynamo:
        pytest.importorskip("torch", "2.13")  # 2.11 cannot export adaptive_max_pool3d
    proto = exported(both_exporters_write, X, dynamo)
    with pools_on_kernels(7):
        assert_outputs(load(proto)(X), outputs_of(both_exporters_write, X))
    whole = {"ReduceMean": 2, "ReduceMax": 1} if dynamo else {"GlobalAveragePool": 2, "MaxPool": 1}
    assert listed(proto) == {"torch.lp_pool": 3, "torch.max_pool": 1, **whole}


def test_unpools_and_uneven_adaptive_pools(newer):
    model = load(newer)
    with pools_on_kernels(9):
        assert_outputs(model(X), outputs_of(only_the_newer_writes, X))
    kinds = ("torch.max_pool", "torch.max_unpool", "torch.adaptive_avg_pool")
    assert listed(newer) == dict.fromkeys(kinds, 3)
    assert not model.weights and not model.blueprint.placement.syncs


def test_they_take_another_batch_but_name_a_baked_size(newer):
    model, x = load(newer, free_sizes=True), noise(5, *X.shape[1:])
    assert_outputs(model(x), outputs_of(only_the_newer_writes, x))
    with pytest.raises(ValueError, match=r"torch\.adaptive_avg_pool node .* windows"):
        model(noise(2, 3, 6, 13, 8))


def test_a_dynamic_adaptive_pool_follows_the_image():
    def pool(x):
        return F.adaptive_avg_pool2d(x, (3, 5))

    model, x = load(exported(pool, X[:, :, 0], True, (0, 2, 3))), noise(1, 3, 16, 13)
    with pools_on_kernels(1):
        assert_outputs(model(x), outputs_of(pool, x))


def test_a_pattern_with_another_constant_runs_as_written():
    x = X[:, :, 0]
    proto = exported(lambda x: F.lp_pool2d(x, 2, 3), x)
    for constant in (each for each in proto.graph.node if each.op_type == "Constant"):
        changed = onnx.ModelProto()
        changed.CopyFrom(proto)
        tensor = changed.graph.node[list(proto.graph.node).index(constant)].attribute[0].t
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(tensor) + 1)))
        assert listed(changed) == {"AveragePool": 1}
        assert_outputs(load(changed)(x), run_onnxruntime(changed, {"x": x}))


def test_of_equal_unpool_indices_the_last_wins(backend):
    inputs = {"x": floats(1, 2).reshape(1, 1, 2), "i": ints(2, 2).reshape(1, 1, 2)}
    proto = make_model([node("MaxUnpool", "x,i", kernel_shape=[3], strides=[2])], inputs)
    assert load(proto)(**inputs)[0].tolist() == [[[0, 0, 2, 0, 0]]]
