"""Builds operations on a chosen stream, without touching the default that all threads share."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import count as counting
from typing import Any

import mlx.core as mx

from mlxpool.core.errors import BadType, BadValue

StreamOrDevice = mx.Stream | mx.ThreadLocalStream | mx.Device | mx.DeviceType | None


def current_stream() -> mx.Stream:
    return mx.default_stream(mx.default_device())


def device_index(device: mx.Device) -> int:
    return next(index for index in counting() if device == mx.Device(device.type, index))


def resolved(stream: Any) -> mx.Stream | mx.ThreadLocalStream:
    if stream is None:
        return current_stream()
    if isinstance(stream, (mx.Stream, mx.ThreadLocalStream)):
        return stream
    if not isinstance(stream, (mx.Device, mx.DeviceType)):
        raise BadType(f"stream must be an mx.Stream, an mx.Device or None, but got {stream!r}")
    device = stream if isinstance(stream, mx.Device) else mx.Device(stream)
    if not mx.is_available(device):
        raise BadValue(f"stream is {stream}, but MLX finds no such device here; leave stream out")
    return mx.default_stream(device)


class Placed:
    """The functions of `mlx.core`, each on one stream: `on.add(a, b)`.

    Operators, methods and subscripts of an array use the default stream, so plain forms avoid them.
    """

    def __init__(
        self,
        stream: StreamOrDevice,
        cpu_puts_in_order: Callable[[], bool] = lambda: False,
        cpu_sums_in_float32: Callable[[], bool] = lambda: False,
    ) -> None:
        self.stream = resolved(stream)
        self.is_cpu = self.stream.device.type == mx.cpu
        self.transformable = True
        self._cpu_puts_in_order, self._cpu_sums_in_float32 = cpu_puts_in_order, cpu_sums_in_float32

    @cached_property
    def index(self) -> int:
        """Of its device."""
        return device_index(self.stream.device)

    @cached_property
    def behind_rules(self) -> "Placed":
        """For a graph that no transform will look into, since the op's rules stand for it."""
        hidden = Placed(self.stream, self._cpu_puts_in_order, self._cpu_sums_in_float32)
        hidden.transformable = False
        return hidden

    def puts_in_order(self) -> bool:
        """Whether the last value that put_along_axis sends to a cell is sure to stay."""
        return self.is_cpu and self._cpu_puts_in_order()

    def sums_in_float32(self) -> bool:
        """Whether `sum` is sure to accumulate bfloat16 in float32."""
        return self.is_cpu and self._cpu_sums_in_float32()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = vars(self)[name] = partial(getattr(mx, name), stream=self.stream)
        return function

    def astype(self, x: mx.array, dtype: mx.Dtype) -> mx.array:
        return x.astype(dtype, stream=self.stream)

    def split(self, x: mx.array, at: int | Sequence[int], dim: int = 0) -> list[mx.array]:
        """As slices: mx.compile raises IndexError when it merges two Splits of one array."""
        ends = [x.shape[dim] * n // at for n in range(1, at)] if isinstance(at, int) else at
        _, *parts = mx.split(x, [0, *ends], dim, stream=self.stream)  # an empty part rules one out
        return parts

    def cut(self, x: mx.array, dim: int, start: int, count: int, step: int = 1) -> mx.array:
        """`count` slices along `dim`, `step` apart."""
        if self.stream == current_stream():
            return x[(slice(None),) * dim + (slice(start, start + (count - 1) * step + 1, step),)]
        # No function of MLX slices with a step, so the steps become an axis of their own.
        step = step if count > 1 else 1
        end = start + count * step
        if end > x.shape[dim]:
            x = self.pad(x, [(0, (end - x.shape[dim]) * (axis == dim)) for axis in range(x.ndim)])
        steps = self.unflatten(self.split(x, [start, end], dim)[1], dim, (count, step))
        return self.squeeze(self.split(steps, [1], dim + 1)[0], dim + 1)

    def after(self, arrays: Sequence[mx.array], earlier: Sequence[mx.array]) -> list[mx.array]:
        """The arrays, once `earlier` are computed. MLX cannot map or export that order."""
        if self.transformable or not earlier:
            return list(arrays)
        # mx.depends takes the stream of its first array.
        return mx.depends([self.stop_gradient(x) for x in arrays], list(earlier))

    def packed(self, x: mx.array) -> mx.array:
        """A view's copy, which is quicker to read many times. MLX cannot export that step."""
        return x if self.transformable else self.contiguous(x)

    def scattered(self, x: mx.array, rows: Any, combine: str, values: mx.array) -> mx.array:
        """`x.at[rows].add(values)` or the like. It takes no stream, so the default one changes."""
        with nullcontext() if self.stream == current_stream() else mx.stream(self.stream):
            return getattr(x.at[rows], combine)(values)

    def add_along_axis(
        self, x: mx.array, indices: mx.array, values: mx.array, dim: int
    ) -> mx.array:
        """Zeros like `x`, with the values added at their indices. `x.at` takes no stream."""
        return mx.vjp(lambda x: self.take_along_axis(x, indices, dim), [x], [values])[1][0]
