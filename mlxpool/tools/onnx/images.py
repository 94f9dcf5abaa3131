"""Reading an image file, of any depth and mode, as a network's input. Needs Pillow."""

import os
from collections.abc import Sequence

import numpy as np

try:
    from PIL import Image, ImageOps
except ImportError:
    raise ValueError("reading an image needs Pillow: pip install 'mlxpool[images]'") from None

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_USUAL_RANGES = (1, 255, 65535)


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """Red, green, blue and alpha from 0 to 1, of shape (height, width, 4), turned upright."""
    try:
        # Given a name, Pillow maps a raw TIFF into memory, and then scrambles a rotated one.
        with open(path, "rb") as file, Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
            # Pillow's own conversion of these modes clips at 255.
            if image.mode == "F" or image.mode.startswith("I"):
                return _deep_grey(image)
            return np.asarray(image.convert("RGBA"), np.float32) / 255
    except FileNotFoundError:
        raise FileNotFoundError(f"image file {str(path)!r} does not exist") from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"file {str(path)!r} is damaged, or is not an image") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"image file {str(path)!r} cannot be read: {error}") from None


def _deep_grey(image: Image.Image) -> np.ndarray:
    """16-bit integers fill their range. Other types get the least usual range that holds them."""
    grey = np.asarray(image).astype(np.float64)
    opaque = np.isfinite(grey) & (grey != image.info.get("transparency", np.nan))
    low, peak = grey[opaque].min(initial=0), grey[opaque].max(initial=0)
    high = 65535 if image.mode.startswith("I;16") else peak
    if low == 0:
        high = next((usual for usual in _USUAL_RANGES if high <= usual < 16 * max(high, 1)), high)
    level = np.where(opaque, (grey - low) / ((high - low) or 1), 0)
    return np.stack([level, level, level, opaque], axis=-1).astype(np.float32)


def with_channels(rgba: np.ndarray, channels: int) -> np.ndarray:
    """Grey, RGB or RGBA. Without an alpha channel, what is transparent becomes white."""
    if channels == 4:
        return rgba
    if channels not in (1, 3):
        raise ValueError(f"an image has 1, 3 or 4 channels, and the model takes {channels}")
    rgb = rgba[..., :3] * rgba[..., 3:] + (1 - rgba[..., 3:])
    return rgb if channels == 3 else (rgb @ _LUMA)[..., None]


def resized(pixels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Pixels from 0 to 1, of shape (height, width, channels), at another height and width."""
    height, width = size
    planes = (Image.fromarray(np.ascontiguousarray(x)) for x in np.moveaxis(pixels, -1, 0))
    scaled = [np.asarray(x.resize((width, height), Image.Resampling.LANCZOS)) for x in planes]
    return np.clip(np.stack(scaled, axis=-1), 0, 1)
