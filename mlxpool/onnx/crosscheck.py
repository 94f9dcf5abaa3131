"""Comparing a model's outputs with those of onnxruntime, which is optional."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import onnx


def run_onnxruntime(
    model: onnx.ModelProto,
    inputs: Mapping[str, np.ndarray],
    outputs: Sequence[str] = (),
    *,
    optimised: bool = True,
) -> list[np.ndarray]:
    """The model's outputs, or the named values, according to onnxruntime's CPU provider.

    Every call draws the same random numbers. Unless it is `optimised`, it runs the nodes as they
    are written: on some CPUs the integer kernels that it would put in their place overflow.
    """
    import onnxruntime

    if outputs:
        model = copy.deepcopy(model)
        del model.graph.output[:]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimised:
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
