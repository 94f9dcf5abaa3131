"""Chooses the back end for a call."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal, TypeVar

import mlx.core as mx

from mlxpool.core import host
from mlxpool.cuda_fallback import launcher as cuda_launcher
from mlxpool.metal import launcher as metal_launcher
from mlxpool.runtime import first_use, internals
from mlxpool.runtime.gpu import GpuBackend, Preview
from mlxpool.runtime.plain import PLAIN, Backend
from mlxpool.schedules import tables

NAMES = ("metal", "cuda", "mlx")

_requested: ContextVar[Backend | None] = ContextVar("mlxpool_backend", default=None)
_exporting: ContextVar[bool] = ContextVar("mlxpool_exporting", default=False)
_Value = TypeVar("_Value")


@cache
def gpu_name() -> str | None:
    """The GPU back end that this machine has, if any."""
    if mx.metal.is_available():
        return "metal"
    return "cuda" if mx.cuda.is_available() and mx.device_count(mx.gpu) else None


@cache
def gpu_backend(name: str) -> GpuBackend:
    if name == "metal":
        obstacle = internals.metal_kernels_run.failure
        return GpuBackend(name, metal_launcher.prepare, tables.APPLE, first_use.check, obstacle)
    obstacle = internals.cuda_kernels_run.failure
    return GpuBackend(name, cuda_launcher.prepare, tables.NVIDIA, obstacle=obstacle)


def preview(name: object) -> Backend:
    """The back end that would serve, whether or not this machine has such a GPU."""
    if name in ("metal", "cuda") and name != gpu_name():
        return _preview(name)
    return _available(name, "backend")


@cache
def _preview(name: str) -> Backend:
    return Preview(name, gpu_backend(name).table)


def _available(name: object, source: str) -> Backend:
    if not isinstance(name, str) or name not in NAMES:
        raise ValueError(f"{source} must be one of {NAMES}, but got {name!r}")
    if name == "mlx":
        return PLAIN
    if name != gpu_name():
        raise ValueError(
            f"{source} asks for {name!r}, but MLX finds no such GPU here; "
            f"use {gpu_name() or 'mlx'!r}"
        )
    return gpu_backend(name)


def on_gpu(stream: Any = None) -> bool:
    return (stream.device if stream else mx.default_device()).type == mx.gpu


def choose(stream: Any = None) -> Backend:
    """The back end for a stream, or the current one. A CPU always gets plain MLX operations."""
    backend = _requested.get() or _available(
        os.environ.get("MLXPOOL_BACKEND") or gpu_name() or "mlx", "MLXPOOL_BACKEND"
    )
    served = backend.serves_any_stream or on_gpu(stream)
    return backend if served and not _exporting.get() else PLAIN


def exporting() -> bool:
    return _exporting.get()


@contextmanager
def setting(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def use_backend(name: Literal["metal", "cuda", "mlx"]) -> AbstractContextManager[None]:
    """Context manager: pool on GPU streams with "metal", "cuda" or "mlx" (plain MLX operations).

    It holds for the current thread and overrides the MLXPOOL_BACKEND environment variable.
    """
    return using(_available(name, "name"))


def using(backend: Backend) -> AbstractContextManager[None]:
    return setting(_requested, backend)


@contextmanager
def exportable() -> Iterator[None]:
    """Context manager: pool with plain MLX operations only, which `mx.export_function` can save."""
    # Reading would evaluate views, which MLX then saves wrongly, as if they were contiguous.
    with setting(_exporting, True), setting(host.may_read, False):
        yield
