"""Builds operations on a chosen stream."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import mlx.core as mx

StreamOrDevice = mx.Stream | mx.ThreadLocalStream | mx.Device | mx.DeviceType | None

# mx.custom_function takes no stream, so the only way to place it is to change the default. MLX's
# default device is shared by all threads: without the lock, two calls could restore each other's.
_default_device_lock = threading.RLock()


def current_stream() -> mx.Stream:
    return mx.default_stream(mx.default_device())


def on_stream(stream: StreamOrDevice) -> AbstractContextManager[Any]:
    return _default_device_lock if stream is None else _switched_to(stream)


@contextmanager
def _switched_to(stream: Any) -> Iterator[None]:
    if not isinstance(stream, (mx.Stream, mx.ThreadLocalStream, mx.Device, mx.DeviceType)):
        raise TypeError(f"stream must be an mx.Stream, an mx.Device or None, but got {stream!r}")
    if stream == mx.gpu and not mx.is_available(mx.Device(mx.gpu)):
        raise ValueError("stream is mx.gpu, but this MLX build has no GPU; leave stream out")
    with _default_device_lock, mx.stream(stream):
        yield
