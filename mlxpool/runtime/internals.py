"""What mlxpool relies on in MLX that MLX does not document.

Each reliance has a quick probe, which runs once, when the feature is first needed. If a later MLX
fails it, the feature takes a plain path, with one warning.
"""

import gc
import io
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn

from mlxpool.core.job import Spec
from mlxpool.cuda_fallback import launcher as cuda_launcher
from mlxpool.metal import launcher as metal_launcher

Function = Callable[..., Any]
MLX_VERSION: str = vars(mx)["__version__"]
_PLAIN_POOLS = "pooling uses plain MLX operations"
_mlx_metal_kernel = mx.fast.metal_kernel


class CompatibilityWarning(RuntimeWarning):
    """This MLX or GPU lacks something that mlxpool relies on, so a slower path gives the result."""


@dataclass
class Reliance:
    what: str
    otherwise: str
    probe: Callable[..., bool]
    causes: dict[tuple[Any, ...], str | None] = field(default_factory=dict)

    def failure(self, *where: Any) -> str | None:
        """Why it cannot be relied on, or None. A probe may take the index of a GPU."""
        if where not in self.causes:
            try:
                cause = None if self.probe(*where) else "a trial gave the wrong result"
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
            if cause:
                cause = f"mlxpool relies on {self.what}, which fails here ({cause.strip()})"
            self.causes[where] = cause
            if cause:
                message = f"{cause}. With MLX {MLX_VERSION}, {self.otherwise}."
                warnings.warn(message, CompatibilityWarning, stacklevel=2)
        return self.causes[where]

    def holds(self, *where: Any) -> bool:
        return self.failure(*where) is None


RELIANCES: list[Reliance] = []


def _reliance(what: str, otherwise: str) -> Callable[[Callable[..., bool]], Reliance]:
    def register(probe: Callable[..., bool]) -> Reliance:
        RELIANCES.append(Reliance(what, otherwise, probe))
        return RELIANCES[-1]

    return register


@_reliance("mx.compile calling the Python function under a transform", "calls take more host time")
def compile_yields_to_transforms() -> bool:
    calls: list[None] = []

    def count(x: mx.array) -> mx.array:
        calls.append(None)
        return x

    x, compiled = mx.array([0.0]), mx.compile(count)
    compiled(x)
    mx.vjp(compiled, [x], [x])
    mx.jvp(compiled, [x], [x])
    mx.vmap(compiled)(mx.array([[0.0]]))
    mx.compile(lambda traced: compiled(traced))(x)
    return len(calls) == 5


@_reliance("mx.fast.metal_kernel's address spaces, and its keeping NaN", _PLAIN_POOLS)
def metal_kernels_run(gpu: int) -> bool:
    """An input is `constant` below a number of elements, and `device` from there on."""
    kernel: Any = mx.fast.metal_kernel(
        name="mlxpool_probe",
        input_names=["few", "many"],
        output_names=["answer"],
        source="const constant int* a = few; const device float* b = many;\n"
        "answer[0] = a[0] + metal::isnan(b[0]);",
    )
    fewest = metal_launcher.FEWEST_DEVICE_ELEMENTS
    inputs = [mx.array([41] * (fewest - 1)), mx.array([float("nan")] * fewest)]
    return kernel(inputs=inputs, **_one_thread(gpu))[0].item() == 42


@_reliance("NVRTC knowing this GPU, and mx.fast.precompiled_cuda_kernel", _PLAIN_POOLS)
def cuda_kernels_run(gpu: int) -> bool:
    """MLX calls the function experimental. It passes inputs, then outputs, then scalars."""
    name = f"mlxpool_probe_{gpu}"
    text = (
        f'extern "C" __global__ void {name}(const int* given, int* answer, int a, int b) '
        "{ *answer = *given + a - b; }"
    )
    (answer,) = mx.fast.precompiled_cuda_kernel(
        name=name,
        compiled_source=cuda_launcher.machine_code(text, mx.Device(mx.gpu, gpu)),
        inputs=[mx.array([40])],
        scalars=[3, 1],
        ensure_row_contiguous=True,
        **_one_thread(gpu),
    )
    return answer.item() == 42


def _one_thread(gpu: int) -> dict[str, Any]:
    device = mx.Device(mx.gpu, gpu)
    return {
        "output_shapes": [(1,)],
        "output_dtypes": [mx.int32],
        "grid": (1, 1, 1),
        "threadgroup": (1, 1, 1),
        "stream": device if mx.is_available(device) else mx.cpu,
    }


@_reliance("the form in which MLX exports a graph", "fuse leaves functions as they are")
def exports_show_the_graph() -> bool:
    """The callback's events, the numbering of related primitives, and the layout of a dot file.

    Also that the garbage collector shows the function within a compiled or a custom one.
    """
    events, dot = list[dict[str, Any]](), io.StringIO()
    kernel: Any = _mlx_metal_kernel("probe", ["x"], ["y"], "// probe")
    launch = _one_thread(0) | {"stream": None}

    def traced(x: mx.array) -> mx.array:
        values = mx.rsqrt(mx.log10(mx.min(mx.stop_gradient(x), 1, keepdims=True)))
        (result,) = kernel(inputs=[values], **launch)
        mx.export_to_dot(dot, result=result)
        return result

    mx.export_function(events.append, traced, mx.zeros((2, 3)))
    steps = [event for event in events if event["type"] == "primitive"]
    drawn = re.findall(r'\{ \d+ \[label ="(\w+)", shape=rectangle\]; \}', dot.getvalue())
    return (
        [(step["name"], list(step["arguments"])) for step in steps[:3]]
        == [("Reduce", [4, [1]]), ("Log", [1]), ("Sqrt", [True])]
        and "// probe" in steps[3]["arguments"][1]
        and gc.get_referents(mx.compile(traced))[1:] == [None, None, traced]
        and gc.get_referents(mx.vmap(traced))[1] is not None
        and gc.get_referents(mx.custom_function(traced))[1] is traced
        and drawn == ["StopGradient", "Min", "Log10", "Rsqrt", "CustomKernel"]
    )


@_reliance("the private attributes of mlx.nn's pooling layers", "patch leaves them as they are")
def pooling_layers_show_their_windows() -> bool:
    window = {"_kernel_size": [3, 4], "_stride": [2, 1], "_padding": [(1, 1), (0, 0)]}
    kinds = [(mlx.nn.MaxPool2d, mx.max, -float("inf")), (mlx.nn.AvgPool2d, mx.mean, 0)]
    for kind, function, padding in kinds:
        layer = kind((3, 4), (2, 1), (1, 0))
        known = {*window, "_pooling_function", "_padding_value", "_axes", *vars(mlx.nn.Module())}
        if (
            any(list(getattr(layer, name)) != value for name, value in window.items())
            or (layer._pooling_function, layer._padding_value) != (function, padding)
            # An attribute that is new may be a setting that the patch would ignore.
            or {*layer, *vars(layer)} != known
        ):
            return False
    return True


@_reliance("a CPU's put_along_axis writing in order", "unpooling on a CPU sorts its indices")
def cpu_puts_in_order() -> bool:
    count = 1024
    cells, values = mx.array([0, 1] * (count // 2)), mx.arange(count, stream=mx.cpu)
    written = mx.put_along_axis(mx.array([0, 0]), cells, values, 0, stream=mx.cpu)
    return written.tolist() == [count - 2, count - 1]


@_reliance("a CPU summing bfloat16 in float32", "a global average converts its input first")
def cpu_sums_in_float32() -> bool:
    count = 512  # a running sum in bfloat16 stops at 256
    ones = mx.array([[1.0] * count] * 2, mx.bfloat16), mx.array([[1.0] * 2] * count, mx.bfloat16)
    sums = (mx.sum(each, each.shape.index(count), stream=mx.cpu) for each in ones)
    return all(each.tolist() == [count] * 2 for each in sums)


def replayed(function: Function, bare: Function, operands: Sequence[Spec]) -> Function:
    """`function`, at a third of its cost in Python when no transform is watching.

    Given ordinary arrays, mx.compile replays what it traced, which here is the bare launch. Given
    a transform's arrays, or on any cache miss, it calls the Python function, which has the rules.
    """
    if not compile_yields_to_transforms.holds():
        return function
    current = bare
    compiled = mx.compile(lambda *arrays: current(*arrays))
    compiled(*(mx.zeros(*spec) for spec in operands))
    current = function
    return compiled


def is_traced(arrays: Sequence[mx.array]) -> bool:
    """Whether a transform may be watching any of the arrays. It errs toward True."""
    if not compile_yields_to_transforms.holds():
        return True
    calls: list[None] = []

    def count(*given: mx.array) -> mx.array:
        calls.append(None)
        return given[0]

    compiled = mx.compile(count)
    for _ in range(2):
        compiled(*arrays)
    return len(calls) > 1


def differentiating() -> bool:
    """Whether a gradient is being traced. It is a hint: either answer gives the right result.

    MLX tells only its own attention. On CUDA that then keeps a second result, and on Metal it
    stops being one primitive. Nothing here is evaluated.
    """
    if not mx.is_available(mx.Device(mx.gpu)):
        return False
    query, dot = mx.zeros((1, 1, 128, 64), mx.float16, stream=mx.gpu), io.StringIO()
    attention = mx.fast.scaled_dot_product_attention(query, query, query, scale=1, stream=mx.gpu)
    mx.export_to_dot(dot, attention)
    if "ScaledDotProductAttention" not in dot.getvalue():
        return mx.metal.is_available()
    return dot.getvalue().count("rank=sink") > 1
