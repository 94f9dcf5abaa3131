"""Fourier transforms, for audio front ends. A complex number is a last axis of size 2."""

import mlx.core as mx
import numpy as np

from ...graph.axes import stored_axis
from ...graph.converter import builtin


@builtin("DFT", host_inputs=["dft_length", "axis"])
def dft(
    x: mx.array,
    dft_length: np.ndarray | None = None,
    axis: np.ndarray | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> mx.array:
    default_axis = -2 if opset >= 20 else 1
    along = stored_axis(default_axis if axis is None else np.asarray(axis).item(), x.ndim)
    length = None if dft_length is None else dft_length.item()
    if inverse and onesided:
        return mx.fft.irfft(_complex(x), length, along)[..., None].astype(x.dtype)
    return _spectrum(x, length, along, bool(inverse), bool(onesided))


@builtin("STFT", host_inputs=["frame_step", "frame_length"])
def stft(
    signal: mx.array,
    frame_step: np.ndarray,
    window: mx.array | None = None,
    frame_length: np.ndarray | None = None,
    *,
    onesided: int = 1,
) -> mx.array:
    signal = signal[..., None] if signal.ndim == 2 else signal
    length = signal.shape[1] if window is None else len(window)
    length = length if frame_length is None else frame_length.item()
    if not 0 < length <= signal.shape[1] or frame_step.item() < 1:
        raise ValueError(f"frames of {length} every {frame_step.item()} do not fit the signal")
    starts = mx.arange(0, signal.shape[1] - length + 1, frame_step.item())
    frames = signal[:, starts[:, None] + mx.arange(length)]
    frames = frames if window is None else frames * window[:, None]
    return _spectrum(frames, length, 2, False, bool(onesided))


@builtin("Slope", internal=True, layout="broadcast")
def slope(imaginary: mx.array, real: mx.array) -> mx.array:
    """The tangent of a phase. An empty bin has the phase 0, as in PyTorch."""
    return imaginary / mx.where((imaginary == 0) & (real == 0), 1, real)


def _complex(x: mx.array) -> mx.array:
    wide = x.astype(mx.float32)
    return wide[..., 0] if x.shape[-1] == 1 else wide[..., 0] + 1j * wide[..., 1]


def _spectrum(x: mx.array, length: int | None, axis: int, inverse: bool, half: bool) -> mx.array:
    if half and x.shape[-1] != 1:
        raise ValueError("a one-sided transform needs a real signal")
    transform = mx.fft.ifft if inverse else mx.fft.rfft if half else mx.fft.fft
    y = transform(_complex(x), length, axis)
    return mx.stack([mx.real(y), mx.imag(y)], axis=-1).astype(x.dtype)
