"""What running a pool relies on in MLX, each with its probe. See reliance.py."""

import io
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import mlx.core as mx

from mlxpool.core.job import Spec
from mlxpool.cuda_fallback import launcher as cuda_launcher
from mlxpool.metal import launcher as metal_launcher
from mlxpool.runtime.reliance import relies_on

Function = Callable[..., Any]
_PLAIN_POOLS = "pooling uses plain MLX operations"


@cache
def _witness() -> mx.array:
    """An array that counts as traced whenever any transform runs.

    The operands cannot tell: an inner transform unmarks all that its function has read, though an
    outer one still follows them. No graph holds this array, so it stays marked.
    """
    kept: list[mx.array] = []

    def keep(x: mx.array) -> mx.array:
        kept.append(mx.negative(x, stream=mx.cpu))
        return x

    mx.vjp(keep, [mx.array(0.0)], [mx.array(0.0)])
    return kept[0]


@relies_on("mx.compile calling the Python function under a transform", "calls take more host time")
def compile_yields_to_transforms() -> bool:
    calls: list[None] = []

    def count(x: mx.array) -> mx.array:
        calls.append(None)
        return x

    def beside(x: mx.array) -> mx.array:
        compiled(_witness())
        return x

    x, compiled = mx.array([0.0]), mx.compile(count)
    compiled(mx.array(0.0))
    mx.vjp(beside, [x], [x])
    mx.jvp(beside, [x], [x])
    mx.vmap(beside)(x)
    mx.compile(beside)(x)
    return len(calls) == 5


@relies_on("mx.fast.metal_kernel's address spaces, and its keeping NaN", _PLAIN_POOLS)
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
    many = metal_launcher.in_device_space(mx.array(float("nan")), None)
    inputs = [mx.array([41] * (fewest - 1)), many]
    return kernel(inputs=inputs, **_one_thread(gpu))[0].item() == 42


@relies_on("NVRTC knowing this GPU, and mx.fast.precompiled_cuda_kernel", _PLAIN_POOLS)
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


@relies_on("a CPU's put_along_axis writing in order", "unpooling on a CPU sorts its indices")
def cpu_puts_in_order() -> bool:
    count = 1024
    cells, values = mx.array([0, 1] * (count // 2)), mx.arange(count, stream=mx.cpu)
    written = mx.put_along_axis(mx.array([0, 0]), cells, values, 0, stream=mx.cpu)
    return written.tolist() == [count - 2, count - 1]


@relies_on("a CPU summing bfloat16 in float32", "a global average converts its input first")
def cpu_sums_in_float32() -> bool:
    count = 512  # a running sum in bfloat16 stops at 256
    ones = mx.array([[1.0] * count] * 2, mx.bfloat16), mx.array([[1.0] * 2] * count, mx.bfloat16)
    sums = (mx.sum(each, each.shape.index(count), stream=mx.cpu) for each in ones)
    return all(each.tolist() == [count] * 2 for each in sums)


def compiled_outside_transforms(function: Function) -> Function:
    """`mx.compile`, whose kernels have no rules, so that any transform gets `function` itself."""
    return partial(mx.compile(lambda _, *arrays: function(*arrays)), _witness())


def replayed(function: Function, bare: Function, operands: Sequence[Spec]) -> Function:
    """`function`, at a third of its cost in Python when no transform is watching.

    Outside any transform, mx.compile replays what it traced, which here is the bare launch. Inside
    one, or on any cache miss, it calls the Python function, which has the rules.
    """
    if not compile_yields_to_transforms.holds():
        return function
    current = bare
    compiled = mx.compile(lambda _, *arrays: current(*arrays))
    compiled(mx.array(0.0), *(mx.zeros(*spec) for spec in operands))
    current = function
    return partial(compiled, _witness())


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
        compiled(*arrays, _witness())
    return len(calls) > 1


def differentiating() -> bool:
    """Whether a gradient is being traced. It is a hint: either answer gives the right result."""
    return _has_gpu() and attention_shows_gradients.holds() and _attention_trains()


@relies_on("MLX's attention showing that a gradient is traced", "gradients take longer")
def attention_shows_gradients() -> bool:
    answers = list[bool]()

    def ask(x: mx.array) -> mx.array:
        answers.append(not _has_gpu() or _attention_trains())
        return x

    mx.vjp(ask, [mx.array(0.0)], [mx.array(0.0)])
    return answers == [True]


def _has_gpu() -> bool:
    return mx.is_available(mx.Device(mx.gpu))


def _attention_trains() -> bool:
    """MLX tells only its own attention that a gradient is being traced. Nothing is evaluated.

    On CUDA attention then keeps a second result, and on Metal it stops being one primitive.
    """
    query, dot = mx.zeros((1, 1, 128, 64), mx.float16, stream=mx.gpu), io.StringIO()
    attention = mx.fast.scaled_dot_product_attention(query, query, query, scale=1, stream=mx.gpu)
    mx.export_to_dot(dot, attention)
    if "ScaledDotProductAttention" not in dot.getvalue():
        return mx.metal.is_available()
    return dot.getvalue().count("rank=sink") > 1
