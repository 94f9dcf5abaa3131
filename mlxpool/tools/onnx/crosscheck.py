"""Comparing a model's outputs with those of onnxruntime, which is optional."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

# The inputs that are the activation's zero point, the weight, and the weight's zero point.
_INTEGER_PRODUCTS = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (2, 3, 5)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (2, 1, 3)),
    "MatMulIntegerToFloat": (4, 1, 5),
    "DynamicQuantizeMatMul": (0, 1, 3),
}


def run_onnxruntime(
    model: onnx.ModelProto, inputs: Mapping[str, np.ndarray], outputs: Sequence[str] = ()
) -> list[np.ndarray]:
    """The model's outputs, or the named values, according to onnxruntime's CPU provider.

    Every call draws the same random numbers. It runs the nodes as they are written: on some CPUs
    the integer kernels that its optimiser would put in their place overflow.
    """
    import onnxruntime

    model = copy.deepcopy(model)
    _make_weights_unsigned(model.graph)
    if outputs:
        del model.graph.output[:]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.set_seed(0)
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        return session.run(None, dict(inputs))
    except Exception as error:  # onnxruntime's errors share no narrower base class.
        cause = " ".join(str(error).split())
        raise ValueError(f"onnxruntime cannot run the model: {cause}") from error


def with_free_sizes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of the model whose inputs take any batch and image sizes, for other runtimes."""
    relaxed = copy.deepcopy(model)
    graph = relaxed.graph
    weights = {tensor.name for tensor in graph.initializer}
    for position, value in enumerate(graph.input):
        dims = value.type.tensor_type.shape.dim
        if value.name not in weights and len(dims) >= 2:
            for axis, dim in enumerate(dims):
                if axis != 1:
                    dim.dim_param = f"size{position}_{axis}"
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    del graph.value_info[:]
    return relaxed


def _make_weights_unsigned(graph: onnx.GraphProto) -> None:
    """On x86 without VNNI, onnxruntime's products of unsigned and signed bytes overflow."""
    signed = {x.name: x for x in graph.initializer if x.data_type == onnx.TensorProto.INT8}
    for index, node in enumerate(graph.node):
        slots = _INTEGER_PRODUCTS.get(node.op_type, ())
        is_signed = [name in signed for slot in slots for name in node.input[slot : slot + 1]]
        for slot in slots[1:] if is_signed == [False, True, True] else ():
            shifted = numpy_helper.to_array(signed[node.input[slot]]).view(np.uint8) ^ 128
            node.input[slot] += f"/unsigned/{index}/{slot}"
            graph.initializer.append(numpy_helper.from_array(shifted, node.input[slot]))


def largest_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, relative to the largest expected magnitude if that is above 1.

    It is infinite when the shapes differ, or when a NaN or an infinity is in only one of the two.
    """
    if actual.shape != expected.shape:
        return float("inf")
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return float("inf")
    error = np.abs(ours[finite] - theirs[finite]).max(initial=0)
    is_count = expected.dtype.kind in "biu"
    return float(error if is_count else error / np.abs(theirs[finite]).max(initial=1))
