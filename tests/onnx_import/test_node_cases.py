"""ONNX's own node tests, for every op that has a converter."""

import warnings
from collections import Counter

import mlx.core as mx
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from mlxpool.onnx import CONVERTERS, UnsupportedModelError
from mlxpool.onnx.ops.pooling import POOLING_OPS

from .support import assert_outputs, pools_on_kernels, through_hook, through_load

# This case counts the ceil_mode overhang in the divisor. PyTorch and onnxruntime do not.
COUNTS_OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"

# All that may be refused in a node test of a supported op.
REFUSALS = ("type ", "training_mode", "mode='cubic'", "tf_crop_and_resize", "only tensors")

ONNX_VERSION = tuple(map(int, onnx.__version__.split(".")[:2]))

# Each release of onnx adds cases. A GPU refuses those in float64 as well.
COUNTED_WITH = (1, 24)

# onnx 1.24 corrected the expected values of these cases.
CORRECTED = (
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_linear_align_corners",
)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def cases_of(cases, op_types):
    """The cases that use one of `op_types` and no op that lacks a converter."""
    for case in cases:
        used = {node.op_type for node in case.model.graph.node}
        outdated = case.name in CORRECTED and ONNX_VERSION < (1, 24)
        if used & op_types and used <= CONVERTERS.keys() and not outdated:
            yield case


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def check(case, run):
    inputs, expected = (list(map(as_array, values)) for values in case.data_sets[0])
    assert_outputs(run(case.model, inputs), expected, case.rtol, case.atol, case.name)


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
    assert len(selected) == 62 if ONNX_VERSION == COUNTED_WITH else selected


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
            assert any(reason in str(error) for reason in REFUSALS), case.name
            counts["refused"] += 1
    if ONNX_VERSION == COUNTED_WITH and mx.default_device() == mx.cpu:
        assert counts == {"passed": 471, "refused": 127}
    assert counts["passed"] > counts["refused"]
