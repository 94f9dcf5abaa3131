"""Remove a photo's background with U-2-Net, imported from ONNX.

    python scripts/remove_background.py u2netp.onnx photo.jpg cutout.png

Needs Pillow, and a U-2-Net file such as the u2netp.onnx that the rembg project releases. What is
transparent in the photo stays so. The cutout has 8 bits a channel.
"""

from pathlib import Path

import click
import numpy as np
from PIL import Image

import mlxpool.onnx
from mlxpool.tools.cli.errors import one_line_errors
from mlxpool.tools.onnx.images import read_image, resized, with_channels

# The network was trained on ImageNet's normalisation.
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def foreground_mask(model: mlxpool.onnx.Model, rgba: np.ndarray, size: int) -> np.ndarray:
    """For each pixel, 1 on the subject and 0 on the background."""
    pixels = resized(with_channels(rgba, 3), (size, size))
    normalised = (pixels / (pixels.max() or 1) - MEAN) / DEVIATION
    # The first output merges the others, which are the network's guesses at each scale.
    saliency = np.array(model(normalised.transpose(2, 0, 1)[None])[0][0, 0])
    return resized(saliency[..., None], rgba.shape[:2])[..., 0]


@click.command(help=__doc__)
@click.argument("model_path", metavar="MODEL", type=click.Path(path_type=Path))
@click.argument("photo_path", metavar="PHOTO", type=click.Path(path_type=Path))
@click.argument("cutout_path", metavar="CUTOUT", type=click.Path(path_type=Path))
@click.option(
    "--size",
    type=click.IntRange(min=1),
    default=320,
    show_default=True,
    help="The side of the square that the network sees.",
)
@one_line_errors()
def main(model_path: Path, photo_path: Path, cutout_path: Path, size: int) -> None:
    if cutout_path.suffix.lower() not in (".png", ".webp"):
        raise ValueError(f"CUTOUT must be .png or .webp to hold transparency, got {cutout_path}")
    rgba = read_image(photo_path)
    rgba[..., 3] *= foreground_mask(mlxpool.onnx.load(model_path, free_sizes=True), rgba, size)
    Image.fromarray(np.round(rgba * 255).astype(np.uint8)).save(cutout_path)
    click.echo(f"Wrote {cutout_path}")


if __name__ == "__main__":
    main()
