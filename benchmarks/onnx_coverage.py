"""Export architectures with both of PyTorch's exporters, and compare each with onnxruntime.

    python -m benchmarks.onnx_coverage --folder build/models [NAME]...

Needs torchvision, timm, onnxscript and onnxruntime. The weights are random. A file that is in the
folder already is not exported again. On an NVIDIA GPU, set MLX_ENABLE_TF32=0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np
import timm
import torch
from torchvision.models import get_model

import mlxpool.onnx
from benchmarks import networks
from benchmarks.exporting import export, with_statistics
from mlxpool.core.dtypes import to_numpy
from mlxpool.onnx.reading.files import read_model
from mlxpool.tools.onnx.crosscheck import largest_error, run_onnxruntime

Shape = tuple[int, ...]
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Architecture:
    """A network, the input shape that it is exported at, and another that it should take."""

    build: Callable[[], torch.nn.Module]
    shape: Shape = (2, 3, 64, 64)
    other_shape: Shape = (3, 3, 96, 80)

    def example(self, shape: Shape) -> torch.Tensor:
        return torch.randint(50, shape) if len(shape) == 2 else torch.rand(shape)


def _torchvision(name: str, *shapes: Shape, **options: object) -> Architecture:
    return Architecture(partial(get_model, name, **options), *shapes)


def _detector() -> torch.nn.Module:
    """Untrained heads score every box alike, so that rounding would decide their order."""
    network = get_model("fasterrcnn_mobilenet_v3_large_320_fpn", weights_backbone=None)
    with torch.no_grad():
        network.rpn.head.conv[0][0].weight *= 10
        network.rpn.head.cls_logits.weight *= 10
        network.roi_heads.box_predictor.cls_score.weight *= 100
    return network


_VIDEO = (2, 3, 16, 32, 32), (1, 3, 8, 48, 32)
_PLAIN = {"aux_logits": False, "init_weights": False}
ARCHITECTURES = {
    "unet": Architecture(networks.UNet),
    "segnet": Architecture(networks.SegNet),
    "crnn": Architecture(networks.CRNN, (2, 1, 16, 40), (3, 1, 16, 64)),
    "xvector": Architecture(networks.XVector, (2, 24, 50), (3, 24, 81)),
    "sentence_encoder": Architecture(networks.SentenceEncoder, (2, 12), (3, 20)),
    **{
        name: _torchvision(name)
        for name in (
            "resnet18",
            "squeezenet1_1",
            "shufflenet_v2_x0_5",
            "mobilenet_v3_small",
            "efficientnet_b0",
            "regnet_y_400mf",
            "convnext_tiny",
            "densenet121",
        )
    },
    "googlenet": _torchvision("googlenet", **_PLAIN),
    "inception_v3": _torchvision("inception_v3", (2, 3, 112, 112), (1, 3, 128, 144), **_PLAIN),
    "lraspp": _torchvision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "deeplabv3": _torchvision("deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "poolformer_s12": Architecture(partial(timm.create_model, "poolformer_s12")),
    "resnetblur18": Architecture(partial(timm.create_model, "resnetblur18")),
    "r3d_18": _torchvision("r3d_18", *_VIDEO),
    "s3d": _torchvision("s3d", (1, 3, 16, 224, 224), (1, 3, 20, 224, 224)),
    "swin_t": _torchvision("swin_t", (2, 3, 64, 64), (3, 3, 64, 64)),
    "maxvit_t": _torchvision("maxvit_t", (2, 3, 224, 224), (1, 3, 224, 224)),
    "fasterrcnn": Architecture(_detector, (1, 3, 160, 160), (1, 3, 160, 200)),
}


def exported(architecture: Architecture, path: Path, dynamo: bool) -> Path:
    if path.exists():
        return path
    torch.manual_seed(0)
    example = architecture.example(architecture.shape)
    sizes = zip(architecture.shape, architecture.other_shape, strict=True)
    free_axes = [axis for axis, (first, second) in enumerate(sizes) if first != second]
    network = with_statistics(architecture.build(), example)
    try:
        return export(network, example.clone(), path, dynamo, free_axes)
    except torch.onnx.OnnxExporterError:
        return export(network, example, path, dynamo)


def _relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """An untrained head's outputs may be tiny, so there is no floor under the scale."""
    scale = np.abs(expected).max(initial=1e-30) if expected.dtype.kind == "f" else 1
    return largest_error(actual / scale, expected / scale)


def _by_place(boxes: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> list[np.ndarray]:
    """Detections come sorted by score, and rounding swaps those whose scores all but tie."""
    order = np.lexsort((boxes @ np.sqrt([2, 3, 5, 7]), labels))
    return [boxes[order], labels[order], scores[order]]


def errors(architecture: Architecture, path: Path) -> dict[Shape, float]:
    """The largest error at each of the two shapes that onnxruntime can run the file at."""
    proto, found = read_model(path), {}
    model = mlxpool.onnx.load(proto)
    for shape in (architecture.shape, architecture.other_shape):
        torch.manual_seed(1)
        x = architecture.example(shape).numpy()
        try:
            expected = run_onnxruntime(proto, {"x": x})
        except ValueError:
            if shape == architecture.shape:
                raise
            continue
        actual = list(map(to_numpy, model(x)))
        if architecture.build is _detector:
            actual, expected = _by_place(*actual), _by_place(*expected)
        found[shape] = max(map(_relative_error, actual, expected))
    return found


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(ARCHITECTURES)), metavar="[NAME]...")
@click.option("--folder", type=click.Path(path_type=Path), default="build/models")
@click.option("--exporter", type=click.Choice(["torchscript", "dynamo"]), help="Only this one.")
def main(names: Sequence[str], folder: Path, exporter: str | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in names or ARCHITECTURES:
        for each in [exporter] if exporter else ["torchscript", "dynamo"]:
            label, architecture = f"{name:20}{each:13}", ARCHITECTURES[name]
            try:
                path = exported(architecture, folder / f"{name}-{each}.onnx", each == "dynamo")
            except Exception as error:  # The exporters' errors share no narrower base class.
                click.echo(f"{label}PyTorch cannot export it: {str(error).splitlines()[0][:90]}")
                continue
            try:
                found = errors(architecture, path)
            except (ValueError, TypeError) as error:
                found, failed = {}, True
                label += " ".join(str(error).split())
            failed |= any(error > TOLERANCE for error in found.values())
            click.echo(label + "  ".join(f"{shape}: {x:.1e}" for shape, x in found.items()))
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
