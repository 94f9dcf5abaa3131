"""ONNX for MLX: an importer for convolutional networks, and pooling for other importers."""

from mlxpool import stored

from . import ops  # noqa: F401  (importing the ops fills CONVERTERS)
from .graph.converter import CONVERTERS, Converter, register
from .model import Model, load
from .onnx2mlx_hook import hook
from .reading.support import UnsupportedModelError
from .weights import Weights

__all__ = [
    "CONVERTERS",
    "Converter",
    "Model",
    "UnsupportedModelError",
    "Weights",
    "hook",
    "load",
    "register",
]

stored.publish(__name__)
