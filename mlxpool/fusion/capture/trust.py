"""What a traced function may use as it is, because it depends on nothing but its arguments."""

import sys
from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    FunctionType,
    GenericAlias,
    MethodDescriptorType,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.core.formula.elementwise import ELEMENTWISE
from mlxpool.fusion.capture.trees import is_plain_enum
from mlxpool.fusion.graph import tracing
from mlxpool.fusion.refusals import UNFUSED, Unfusable
from mlxpool.runtime.reliance import relies_on


@dataclass(frozen=True, eq=False)
class Trusted:
    """A function of mlxpool's own that reads only its arguments and what never changes."""

    function: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def refusing(reason: str) -> Trusted:
    """Does nothing, but ends a trace, and with a better reason than the trace would find."""

    def refuse() -> None:
        if tracing.in_trace():
            raise Unfusable(reason)

    return Trusted(refuse)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _members(owner: Any, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split() if hasattr(owner, name)]


_PURE_MODULES = _words(
    "abc builtins cmath collections.abc copy itertools math numbers operator types typing "
    "_functools _operator numpy numpy.fft numpy.linalg"
)
# Their classes in C are containers, and those in Python may hold the user's data and code.
_PURE_IN_C = _words("collections functools")
_IMPURE_NAMES = _words(
    "__build_class__ __import__ breakpoint compile eval exec globals id input print "
    "fromfile fromregex genfromtxt geterr load loadtxt memmap save savetxt savez savez_compressed "
    "set_printoptions seterr"
)
_NAMED = (type, FunctionType, BuiltinFunctionType, type(np.sum))
_STATELESS = (
    ClassMethodDescriptorType,
    MethodDescriptorType,
    Trusted,
    UnionType,
    WrapperDescriptorType,
    np.ufunc,
    object,
    type(mx.array.sum),
    type(vars(namedtuple("Pair", "first"))["first"]),
)
_FROM_MLX = {
    id(member): member
    for member in [
        *_members(mx, "array Device DeviceType Dtype DtypeCategory Stream finfo iinfo asarray"),
        *_members(mx, "broadcast_shapes can_cast isdtype issubdtype result_type"),
        *_members(mx, "default_device grad jvp value_and_grad vjp vmap"),
        *(mx.metal.is_available, mx.cuda.is_available, mx.random.key),
        # These show in a graph as what they are. mlx.nn's pools are known by the first two.
        *(mx.max, mx.mean, *(op.function for op in ELEMENTWISE.values())),
    ]
}
_MLX_FUNCTION: Any = type(mx.add)
_metal_kernel = mx.fast.metal_kernel
_MLX_COMPOUNDS = ("mlx.core.fast", "mlx.core.fft", "mlx.core.linalg", "mlx.core.random")
_MLX_EFFECTS = _words("load set_default_stream synchronize")
_OUR_EFFECTS = ("mlxpool.api.explanation", "mlxpool.api.patching")
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # bits of a class's __flags__


def is_pure(value: Any) -> bool:
    kind = type(value)
    if kind is GenericAlias or kind.__module__ == "typing":  # an alias leads to its class
        return is_pure(getattr(value, "__origin__", object))
    if id(value) in _FROM_MLX or kind in _STATELESS:
        return True
    if not issubclass(kind, _NAMED):
        return False
    # functools.wraps copies the name of a module, but not its globals.
    module = value.__globals__.get("__name__") if kind is FunctionType else value.__module__
    module = value.__module__ if str(module).startswith("numpy.") else str(module)
    if isinstance(value, type) and (
        is_plain_enum(value) or (module in _PURE_IN_C and not is_python_class(value))
    ):
        return True
    # A class that is made by a call takes the name of the module that made it, such as `types`.
    is_made = isinstance(value, type) and is_python_class(value)
    if is_made and getattr(sys.modules.get(module), value.__name__, None) is not value:
        return False
    is_ours = module.startswith("mlxpool.core.")
    return (module in _PURE_MODULES or is_ours) and value.__name__ not in _IMPURE_NAMES


def is_python_class(kind: type) -> bool:
    """Whether it adds nothing to an instance but attributes."""
    is_heap = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return is_heap and not isinstance(vars(kind).get("__new__"), BuiltinFunctionType)


def is_operation(value: Any) -> bool:
    """Whether it is a function from arrays to arrays. In MLX, those take a stream."""
    if type(value) is FunctionType:
        module = str(value.__globals__.get("__name__"))
        return module.startswith("mlxpool.api.") and module not in _OUR_EFFECTS
    return (
        type(value) is _MLX_FUNCTION
        and value.__module__ in ("mlx.core", *_MLX_COMPOUNDS)
        and ("stream:" in value.__nb_signature__[0][0] or value is mx.depends)
        and value.__name__ not in _MLX_EFFECTS
    )


def is_compound(operation: Any) -> bool:
    """Whether its primitives differ from one device to another, and never join a kernel."""
    return operation.__module__ in _MLX_COMPOUNDS


def is_custom_kernel(value: Any) -> bool:
    is_unnamed = type(value) is _MLX_FUNCTION and value.__module__ is None
    return is_unnamed and "output_shapes" in value.__doc__


def makes_custom_kernels(value: Any) -> bool:
    is_mlxs = type(value) is _MLX_FUNCTION and value.__module__ == "mlx.core.fast"
    return is_mlxs and value.__name__ in ("metal_kernel", "cuda_kernel")


@relies_on("the signatures of MLX's functions showing which of them take a stream", UNFUSED)
def functions_show_their_signatures() -> bool:
    kernel = _metal_kernel("probe", ["x"], ["y"], "")
    return is_operation(mx.add) and not is_operation(mx.eval) and is_custom_kernel(kernel)
