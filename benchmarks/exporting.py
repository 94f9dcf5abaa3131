"""Exporting a PyTorch network with either of PyTorch's exporters."""

import contextlib
import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch


def with_statistics(network: torch.nn.Module, example: torch.Tensor) -> torch.nn.Module:
    """The network in eval mode, with the batch statistics of the example.

    Untrained statistics shrink the signal layer by layer, until any output would match.
    """
    network.eval()
    for module in network.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.train()
            module.momentum = 0.9
    with torch.no_grad():
        network(example)
    return network.eval()


def export(
    network: torch.nn.Module,
    example: torch.Tensor,
    path: Path,
    dynamo: bool,
    free_axes: Sequence[int] = (),
) -> Path:
    """Write the network with an input named x, whose `free_axes` may have any size."""
    options: dict = {"dynamic_axes": {"x": list(free_axes)}, "opset_version": 17}
    if dynamo:
        free = dict.fromkeys(free_axes, torch.export.Dim.AUTO)
        options = {"dynamic_shapes": [free] if free else None, "verbose": False}
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        torch.onnx.export(network, (example,), path, input_names=["x"], dynamo=dynamo, **options)
    return path
