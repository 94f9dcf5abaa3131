"""PyTorch's exports of small networks."""

import tempfile
from pathlib import Path

import torch

from benchmarks.exporting import export
from mlxpool.onnx.reading.files import read_model


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(network, x, dynamo=False, free_axes=()):
    """The model that PyTorch writes for a module or a function of one array."""
    module = network if isinstance(network, torch.nn.Module) else Function(network)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        return read_model(export(module.eval(), torch.from_numpy(x), path, dynamo, free_axes))


def outputs_of(network, x):
    with torch.no_grad():
        outputs = network(torch.from_numpy(x))
    return [y.numpy() for y in (outputs if isinstance(outputs, tuple | list) else [outputs])]
