"""What a record holds."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import numpy as np

import mlxpool
from mlxpool.tools.cases.dice import Dice
from mlxpool.tools.cases.values import LAST, Values
from mlxpool.tools.jobs import Application

FLOATS = ("float32", "float16", "bfloat16")

Function = Callable[..., Any]
Operand = Values | np.ndarray


@dataclass(frozen=True, eq=False)
class Case:
    """A call as data. Its operands are the `Values` and NumPy arrays among its arguments.

    A name stands for that function of mlxpool, which its namesake in the reference judges. Any
    other function is judged by `reference` or, if there is none, by itself in plain MLX.
    """

    function: str | Function
    arguments: Sequence[Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    label: str = ""  # needed where `function` is not a name
    reference: Function | None = None  # gives the results, or them with a pullback
    # `check` runs enough of the cases that have traits for each trait to meet each kernel.
    traits: tuple[Hashable, ...] = ()

    @property
    def layout(self) -> str:
        return self.options.get("layout", LAST)

    @property
    def operands(self) -> list[Operand]:
        given = [*self.arguments, *self.options.values()]
        listed = (each for value in given for each in (value if type(value) is list else [value]))
        return [each for each in listed if isinstance(each, Operand)]

    @property
    def settings(self) -> dict[str, Any]:
        """The options that are neither operands nor the layout."""
        options = self.options.items()
        return {k: v for k, v in options if k != "layout" and not isinstance(v, Operand)}

    def bound(self, function: Function | None = None) -> Function:
        """A function of the operands alone. The one given has to take this call's arguments."""
        target: Any = function or self.function
        target = getattr(mlxpool, target) if isinstance(target, str) else target

        def call(*operands: Any, **more: Any) -> Any:
            given = iter(operands)
            arguments = [_filled(value, given) for value in self.arguments]
            options = {name: _filled(value, given) for name, value in self.options.items()}
            return target(*arguments, **options | more)

        return call

    def applied(self, dtype: mx.Dtype) -> Application:
        """With operands that are not evaluated yet."""
        operands = list(enumerate(self.operands))
        arrays = [x.made(dtype, i) if isinstance(x, Values) else mx.array(x) for i, x in operands]
        varied = [i for i, x in operands if isinstance(x, Values) and not x.fixed]
        return Application(self.bound(), arrays, tuple(varied))

    def __str__(self) -> str:
        shape = "x".join(map(str, self.operands[0].shape))
        values = [str(each) for each in self.arguments if not isinstance(each, Operand | list)]
        values += [f"{name}={value}" for name, value in self.settings.items()]
        return self.label or " ".join([str(self.function), shape, *values])


def _filled(value: Any, given: Iterator[Any]) -> Any:
    if type(value) is list:
        return [_filled(each, given) for each in value]
    return next(given) if isinstance(value, Operand) else value


def call(function: str, /, *arguments: Any, **options: Any) -> Case:
    return Case(function, arguments, options)


class Workload(NamedTuple):
    """A call at a realistic size, for `bench`."""

    make: Callable[[int, str], Case]  # from a batch and a layout
    batch: int  # in full; it shrinks to fit the machine
    # The same work by hand, with the function's arguments. By default, its plain MLX form.
    peer: Function | None = None
    read: float = 1.0  # the share of the first operand that is not padding
    op: str | None = None  # as --op spells it, for a window pool; its peer is mlx.nn


@dataclass(frozen=True, eq=False)
class Record:
    name: str
    # Small calls, which the tests put under every transform. Unless there is a `grid`, `check`
    # runs them, and they have to reach each of the op's functions and kernels.
    examples: Sequence[Case]
    draw: Callable[[Dice], Case] | None = None  # a random call; every public op has this
    workloads: Mapping[str, Workload] = field(default_factory=dict)
    grid: Callable[[], Iterable[Case]] = tuple  # many calls with traits, for `check` to pick from
    dtypes: tuple[str, ...] = FLOATS
    exact: bool = False  # whether results, though not gradients, must match to the bit
    differentiable: bool = True
    # Whether each plane of a result depends on that plane of the operands alone, so that `bench`
    # can give a few planes to the reference. Otherwise the peer is its judge.
    planewise: bool = False
    # What a gradient has to read besides the cotangent, which counts as traffic.
    gradient_reads: Literal["nothing", "winners", "input"] = "nothing"
