"""Every public function, array method and layer of MLX, placed between two fused pools."""

import inspect
import random
import re
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

import mlxpool
from tests.comparing import assert_close
from tests.conftest import needs_quantized_products
from tests.fusion.programs import values

SPACES = {"": mx, "fast.": mx.fast, "fft.": mx.fft, "linalg.": mx.linalg, "random.": mx.random}
SPACES["array."] = mx.array
X = values(random.Random(0), (2, 8, 64), mx.float32)

NOT_ON_ARRAYS = """
    async_eval broadcast_shapes can_cast checkpoint clear_cache clear_streams compile default_device
    default_stream device_count device_info disable_compile einsum_path enable_compile eval
    export_function export_to_dot exporter from_dlpack get_active_memory get_array_buffer_size
    get_cache_memory get_memory_limit get_peak_memory get_printoptions import_function is_available
    isdtype issubdtype load new_stream new_thread_local_stream new_thread_unsafe_stream printoptions
    reset_peak_memory result_type save save_gguf save_safetensors savez savez_compressed
    set_cache_limit set_default_device set_default_stream set_memory_limit set_printoptions
    set_wired_limit stream synchronize array.item array.tolist random.seed Module
"""
TESTED_ELSEWHERE = """
    grad jvp value_and_grad vjp vmap fast.cuda_kernel fast.metal_kernel fast.precompiled_cuda_kernel
"""
NEEDING_SEVERAL_MACHINES = """
    AllToShardedLinear FullyShardedModule QuantizedAllToShardedLinear QuantizedShardedToAllLinear
    ShardedToAllLinear
"""
# On CUDA, MLX has no gather_qmm for float32 of this shape.
NEEDING_OTHER_GPUS = "QQLinear gather_qqmm qqmm" + " gather_qmm" * mx.cuda.is_available()
UNINITIALISED = "empty empty_like"
SKIPPED = {
    *f"{NOT_ON_ARRAYS} {TESTED_ELSEWHERE} {NEEDING_SEVERAL_MACHINES}".split(),
    *f"{NEEDING_OTHER_GPUS} {UNINITIALISED}".split(),
}
# These may run unfused, with a warning. As functions of mlx.core, they fuse.
REFUSED = {"array.diagonal", "array.logcumsumexp"}


def ids(y, count=2):
    return (mx.abs(y) * 4).astype(mx.uint32) % count


def square(y):
    return y[0, :, :4] @ y[0, :, :4].T + 4 * mx.eye(4)


def heads(y):
    return mx.tile(y, (1, 8, 1))[None]


def quantized(y):
    return mx.quantize(mx.stop_gradient(y[0]))


# Positional arguments, from an array of (2, 4, 64). A function gets the first few that it takes.
USUAL = [
    lambda y: (y,),
    lambda y: (y, y[:, ::-1]),
    lambda y: (y, -2),
    lambda y: (y, 2),
    lambda y: (y, 0.5),
    lambda y: (y, -1, 0),
    lambda y: (y, (-1, 0, -2)),
    lambda y: (y, (-1, 8)),
    lambda y: (y, mx.float16),
    lambda y: (y, y.swapaxes(1, 2)),
    lambda y: (y > 0, y, -y),
    lambda y: (y, -1, 1),
    lambda y: (ids(y), ids(y, 3)),
    lambda y: (ids(y),),
    lambda y: ([y, y],),
    lambda y: (y[0, 0],),
    lambda y: (y[0, 0], y[1, 0]),
    lambda y: (y[:1],),
    lambda y: (5,),
    lambda y: ((3, 5),),
    lambda y: (1, 7),
    lambda y: ((2, 3), 1.5),
    lambda y: (),
]
OWN = {
    "addmm": lambda y: (y[..., :4], y, y.swapaxes(1, 2), -0.5, 2),
    "as_strided": lambda y: (y, (3, 4), (5, 2), 7),
    "array.reshape": lambda y: (y, -1, 8),
    "broadcast_to": lambda y: (y, (3, 2, 4, 64)),
    "conv1d conv_transpose1d": lambda y: (y, y[:, :3]),
    "conv2d conv_transpose2d conv_general": lambda y: (heads(y), y[:, None, :3]),
    "conv3d conv_transpose3d": lambda y: (y[None, None], y[:, None, None, :3]),
    "depends": lambda y: ([y], [y * 2]),
    "dequantize": quantized,
    "einsum": lambda y: ("abc,adc->bd", y, y),
    "from_fp8": lambda y: (ids(y, 100).astype(mx.uint8),),
    "gather_qmm": lambda y: (y, *(each[None] for each in quantized(y))),
    "put_along_axis": lambda y: (y, ids(y[:, :1]), y[:, :1], -2),
    "quantized_matmul": lambda y: (y, *quantized(y)),
    "segmented_mm": lambda y: (y[0], y[1].T, mx.array([[0, 8], [8, 64]], mx.uint32)),
    "slice": lambda y: (y, mx.array([1]), [-2], (2, 2, 64)),
    "slice_update": lambda y: (y, y[:, :2], mx.array([1]), [-2]),
    "take take_along_axis": lambda y: (y, ids(y), -2),
    "tensordot": lambda y: (y, y, [[-1, 0], [-1, 0]]),
    "unflatten": lambda y: (y, -1, (-1, 8)),
    "fast.cross_entropy": lambda y: (y, ids(y[..., 0], 5).astype(mx.int32)),
    "fast.gated_delta_update": lambda y: (y[None], -y[None], y[None], *[y[None, ..., 0] / 4] * 2),
    "fast.layer_norm": lambda y: (y, None, y[0, 0], 0.1),
    "fast.rms_norm": lambda y: (y, y[0, 0], 0.1),
    "fast.rope": lambda y: (heads(y), 32),
    "fast.scaled_dot_product_attention": lambda y: (heads(y), heads(-y), heads(y)),
    "linalg.cross": lambda y: (y[..., :3], y[..., 3:6]),
    "linalg.solve linalg.solve_triangular": lambda y: (square(y), y[0]),
    "random.split": lambda y: (mx.random.key(3), 3),
    "random.multivariate_normal": lambda y: (y[0, :, 0], square(y)),
}
OWN = {name: arguments for names, arguments in OWN.items() for name in names.split()}
REQUIRED = {
    "fast.rope": {"traditional": False, "base": 100.0, "scale": 0.5, "offset": 3},
    "fast.scaled_dot_product_attention": {"scale": 0.1},
}
# Each is also tried alone wherever a parameter has its name. So is the opposite of every flag.
UNUSUAL = {
    "axes": [(-1, 0), (-2,), (-1, 0, 1)],
    "axis": [-1, -2, 0, (-1, 0)],
    "axis1": [-1],
    "bits": [8],
    "constant_values": [-1.5],
    "ddof": [1],
    "decimals": [1],
    "dilation": [2],
    "dtype": [mx.float16],
    "end_axis": [-2],
    "k": [-1],
    "kernel_dilation": [2],
    "mask": ["causal"],
    "mode": ["edge", "same"],
    "n": [5],
    "norm": ["ortho"],
    "offset": [-1, 1],
    "ord": [1],
    "padding": [1],
    "shape": [(3, 5)],
    "start_axis": [-2],
    "stream": [mx.cpu],
    "stride": [2],
    "window_size": [8],
}
LAYERS = {
    "ALiBi": [lambda: partial(nn.ALiBi(), offset=0)],
    "Bilinear": [lambda: partial(twice, nn.Bilinear(64, 64, 3))],
    "Embedding": [lambda: partial(looked_up, nn.Embedding(5, 8))],
    "MultiHeadAttention": [lambda: partial(thrice, nn.MultiHeadAttention(64, 1, bias=True))],
    "QuantizedEmbedding": [lambda: partial(looked_up, nn.QuantizedEmbedding(5, 64))],
    "Sequential": [lambda: nn.Sequential(nn.Linear(64, 2), mx.abs)],
    "Transformer": [lambda: partial(unmasked, nn.Transformer(64, 2, 1, 1, 8, dropout=0.5), 2, 3)],
    "TransformerDecoder": [lambda: partial(unmasked, nn.TransformerDecoder(1, 64, 2, 8), 2, 2)],
    "TransformerDecoderLayer": [lambda: partial(unmasked, nn.TransformerDecoderLayer(64, 2), 2, 2)],
    "TransformerEncoder": [lambda: partial(unmasked, nn.TransformerEncoder(1, 64, 2, 8), 1, 1)],
    "TransformerEncoderLayer": [lambda: partial(unmasked, nn.TransformerEncoderLayer(64, 2), 1, 1)],
    "Upsample": [partial(nn.Upsample, 1.5, mode) for mode in ("nearest", "linear", "cubic")],
}
CONSTRUCTIONS = [
    (),
    (64,),
    (64, 64),
    (2, 64),
    (64, 2, 1, 2, 1),
    (64, 2, 2),
    (0.25,),
    (2,),
    (3, 2, 1),
]
RANKS = [lambda y: y, lambda y: y[None], lambda y: mx.stack([y, -y])[None]]


def twice(layer, y):
    return layer(y, -y)


def thrice(layer, y):
    return layer(y, -y, y, nn.MultiHeadAttention.create_additive_causal_mask(y.shape[1]))


def looked_up(layer, y):
    return layer(ids(y[..., 0], 5))


def unmasked(layer, arrays, masks, y):
    return layer(*[y] * arrays, *[None] * masks)


def between_pools(work):
    def function(x):
        results = work(pooled := mlxpool.max_pool1d(x * 0.5 + 0.125, 2))
        arrays = [y for _, y in tree_flatten(results) if isinstance(y, mx.array)]
        real = [mx.abs(y) if y.dtype == mx.complex64 else y.astype(mx.float32) for y in arrays]
        rows = [mx.concatenate([y.flatten(), mx.zeros(2)])[None, :, None] for y in real]
        return [pooled, *arrays], [mlxpool.avg_pool1d(-row, 2) for row in rows]

    return function


def values_of(function):
    mx.random.seed(1)
    results = [y for _, y in tree_flatten(function(X))]
    mx.eval(results)
    return [mx.view(y[..., None], mx.float32) if y.dtype == mx.complex64 else y for y in results]


def gradient_of(function):
    mx.random.seed(1)
    gradient = mx.grad(lambda x: sum(mx.sin(y).sum() for y in function(x)[1]))(X)
    mx.eval(gradient)
    return gradient


def agrees(work, may_refuse=False):
    """False if MLX itself does not take these arguments."""
    function = between_pools(work)
    try:
        wanted = values_of(function)
    except (IndexError, RuntimeError, TypeError, ValueError):
        return False
    if len(wanted) == 1:
        return False
    fused = mlxpool.fuse(function)
    for pair in zip(values_of(fused), wanted, strict=True):
        assert_close(*pair, 2e-3)
    explanation = mlxpool.explain(fused, X)
    assert may_refuse or explanation.kernels[0].steps[:2] == ("Multiply", "Add"), explanation
    try:
        gradient = gradient_of(function)
    except (RuntimeError, ValueError):  # MLX has no derivative for it
        return True
    assert_close(gradient_of(fused), gradient, 2e-3)
    return True


def public(space, test):
    return [name for name in dir(space) if name[0] != "_" and test(getattr(space, name))]


def is_function(value):
    return callable(value) and not isinstance(value, type)


ACTIVATIONS = vars(nn.layers.activations)
FUNCTIONS = {
    prefix + name: getattr(space, name)
    for prefix, space in SPACES.items()
    for name in public(space, is_function)
}
FUNCTIONS |= {
    f"nn.{name}": getattr(nn, name) for name in public(nn, is_function) if name in ACTIVATIONS
}
CLASSES = public(nn, lambda value: isinstance(value, type) and issubclass(value, nn.Module))


def keywords_of(function):
    signature = (getattr(function, "__nb_signature__", None) or [[""]])[0][0]
    for name, default in re.findall(r"(\w+): [^=]*?= (\\\d+|\w+)", signature):
        flags = [True, False] if default in ("True", "False") or default[0] == "\\" else []
        yield from ({name: value} for value in UNUSUAL.get(name, flags))


def calling(function, arguments, **keywords):
    return lambda y: function(*arguments(y), **keywords)


@pytest.mark.filterwarnings("ignore::mlxpool.FusionWarning")
@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - SKIPPED))
def test_function(name, fusing):
    if name == "quantized_matmul":
        needs_quantized_products()
    function, required = FUNCTIONS[name], REQUIRED.get(name, {})
    choices = [OWN[name]] if name in OWN else USUAL
    if name.startswith("linalg.") or name == "random.multivariate_normal":
        required, choices = {"stream": mx.cpu}, [OWN.get(name, lambda y: (square(y),))]
    taken = []
    for arguments in choices:
        if len(taken) < 2 and agrees(calling(function, arguments, **required), name in REFUSED):
            taken.append(arguments)
    assert taken and (fusing or name in REFUSED)
    for keywords in keywords_of(function):
        agrees(calling(function, taken[0], **required | keywords), name in REFUSED)


def made(kind, arguments):
    try:
        inspect.signature(kind).bind(*arguments)
        return [kind(*arguments)]
    except (RuntimeError, TypeError, ValueError):
        return []


@pytest.mark.parametrize("name", sorted({*CLASSES} - SKIPPED))
def test_layer(name, fusing):
    if name == "QuantizedLinear":
        needs_quantized_products()
    kind = getattr(nn, name)
    layers = [make() for make in LAYERS.get(name, [])]
    layers = layers or [layer for arguments in CONSTRUCTIONS for layer in made(kind, arguments)]
    taken = 0
    for layer in layers:
        for shaped in RANKS:
            if taken < 3 and agrees(lambda y, layer=layer, shaped=shaped: layer(shaped(y))):
                taken += 1
                if isinstance(layer, nn.Module):
                    layer.eval()
                    assert agrees(lambda y, layer=layer, shaped=shaped: layer(shaped(y)))
                break
    assert taken and fusing
