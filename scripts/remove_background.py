"""Remove a photo's background with U-2-Net, imported from ONNX.

    python scripts/remove_background.py u2netp.onnx photo.jpg cutout.png

Needs Pillow, and a U-2-Net file such as the u2netp.onnx that the rembg project releases.
"""

from pathlib import Path

import click
import mlx.core as mx
import numpy as np
from PIL import Image, ImageOps

import mlxpool.onnx
from mlxpool.tools.cli.errors import one_line_errors

# The network was trained on ImageNet's normalisation.
MEAN = (0.485, 0.456, 0.406)
DEVIATION = (0.229, 0.224, 0.225)


def foreground_mask(model: mlxpool.onnx.Model, photo: Image.Image, size: int) -> Image.Image:
    """A greyscale image of the photo's size: white on the subject, black on the background."""
    pixels = mx.array(np.asarray(photo.resize((size, size), Image.Resampling.LANCZOS)))
    scaled = pixels.astype(mx.float32) / mx.maximum(pixels.max(), 1)
    normalised = (scaled - mx.array(MEAN)) / mx.array(DEVIATION)
    # The first output merges the others, which are the network's guesses at each scale.
    saliency = model(normalised.transpose(2, 0, 1)[None])[0][0, 0]
    mask = Image.fromarray(np.array(mx.round(saliency * 255).astype(mx.uint8)))
    return mask.resize(photo.size, Image.Resampling.LANCZOS)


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
    model = mlxpool.onnx.load(model_path, free_sizes=True)
    with Image.open(photo_path) as opened:
        photo = ImageOps.exif_transpose(opened).convert("RGB")
    photo.putalpha(foreground_mask(model, photo, size))
    photo.save(cutout_path)
    click.echo(f"Wrote {cutout_path}")


if __name__ == "__main__":
    main()
