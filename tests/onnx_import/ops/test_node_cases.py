"""ONNX's own node tests, for every op that has a converter."""

import re
import warnings
from collections import Counter

import ml_dtypes
import mlx.core as mx
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import mlxpool.onnx
from mlxpool.onnx import CONVERTERS, UnsupportedModelError
from mlxpool.onnx.ops.spatial.pooling import POOLING_OPS
from mlxpool.onnx.ops.spatial.resize import RESIZING_OPS
from mlxpool.onnx.ops.tensors.randomness import RANDOM_OPS
from mlxpool.ops.resize import Resize
from mlxpool.runtime import backends, dispatch

from ..support import assert_outputs, pools_on_kernels, through_hook, through_load

# This case counts the ceil_mode overhang in the divisor. PyTorch and onnxruntime do not.
COUNTS_OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"

# All that may be refused in a node test of a supported op.
REFUSALS = (
    "type ",
    "only tensors",
    "training_mode",
    "reduction='mean'",
    "Attention",
)

# The expected values of these are exact only in a wider type, or to one order of summation.
# They may be off by two roundings of their largest value.
ROUNDED = re.compile(r"test_(attention.*(bf16|fp16)|dft|logsoftmax_small.*expanded)")

ONNX_VERSION = tuple(map(int, onnx.__version__.split(".")[:2]))

# Each release of onnx adds cases. Other releases, and a GPU, which refuses float64, get a floor.
COUNTED_WITH = (1, 24)
POOLING_PASSED, PASSED, REFUSED = 62, 1475, 249

# onnx 1.24 corrected the expected values of these cases.
CORRECTED = (
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def ops_in(graph):
    for node in graph.node:
        yield node.op_type
        yield from (op for attribute in node.attribute for op in ops_in(attribute.g))


def cases_of(cases, op_types):
    """The cases that use one of `op_types` and no op that lacks a converter."""
    for case in cases:
        used = set(ops_in(case.model.graph))
        outdated = case.name in CORRECTED and ONNX_VERSION < (1, 24)
        is_random = not used.isdisjoint(RANDOM_OPS)
        if used & op_types and used <= CONVERTERS.keys() and not outdated and not is_random:
            yield case


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def check(case, run):
    inputs, expected = (list(map(as_array, values)) for values in case.data_sets[0])
    atol = case.atol
    if ROUNDED.match(case.name):
        y = expected[0]
        atol = 2 * float(ml_dtypes.finfo(y.dtype).eps) * float(np.abs(y).max())
    assert_outputs(run(case.model, inputs), expected, case.rtol, atol, case.name)


def with_inputs_as_constants(model, inputs):
    """This sends the ops that fold through NumPy, and makes the others read parameters."""
    if not all(isinstance(x, np.ndarray) for x in inputs):
        return through_load(model, inputs)
    frozen = onnx.ModelProto()
    frozen.CopyFrom(model)
    for declared, x in zip(model.graph.input, inputs, strict=True):
        frozen.graph.initializer.append(numpy_helper.from_array(x, declared.name))
    return through_load(frozen, [])


@pytest.mark.parametrize("run", [through_load, through_hook])
def test_pooling_cases_pass(cases, run):
    selected = [case for case in cases_of(cases, set(POOLING_OPS)) if case.name != COUNTS_OVERHANG]
    for case in selected:
        with pools_on_kernels():
            check(case, run)
    assert len(selected) >= 0.8 * POOLING_PASSED
    assert len(selected) == POOLING_PASSED or ONNX_VERSION != COUNTED_WITH


@pytest.mark.parametrize("run", [through_load, through_hook])
def test_resize_cases_pass(cases, run):
    selected = list(cases_of(cases, set(RESIZING_OPS)))
    for case in selected:
        posed = []
        with backends.setting(dispatch.interceptor, lambda *call, to=posed: to.append(call[0].op)):
            check(case, run)
        assert any(isinstance(op, Resize) for op in posed), case.name
    assert len(selected) >= 38


def test_roi_align_cases_pass_through_the_hook(cases):
    onnx2mlx = pytest.importorskip("onnx2mlx")
    selected = list(cases_of(cases, {"RoiAlign"}))
    for case in selected:
        with mlxpool.onnx.hook(opset=case.model.opset_import[0].version):
            forward = onnx2mlx.convert_to_mlx(case.model)
        check(case, lambda _, inputs, forward=forward: [forward(*map(mx.array, inputs))])
    assert len(selected) >= 3


@pytest.mark.xfail(
    ONNX_VERSION >= (1, 24), reason="it counts the overhang", raises=AssertionError, strict=True
)
@pytest.mark.parametrize("run", [through_load, through_hook])
def test_the_case_that_counts_the_overhang(cases, run):
    [case] = (case for case in cases if case.name == COUNTS_OVERHANG)
    check(case, run)


@pytest.mark.parametrize("run", [through_load, with_inputs_as_constants])
def test_other_cases_pass_or_are_refused_by_name(cases, run):
    counts = Counter()
    for case in cases_of(cases, CONVERTERS.keys() - set(POOLING_OPS)):
        try:
            check(case, run)
            counts["passed"] += 1
        except UnsupportedModelError as error:
            assert all(any(x in line for x in REFUSALS) for line in error.problems), case.name
            counts["refused"] += 1
    if ONNX_VERSION == COUNTED_WITH and mx.default_device() == mx.cpu:
        assert counts == {"passed": PASSED, "refused": REFUSED}
    assert counts["passed"] >= 0.8 * PASSED
