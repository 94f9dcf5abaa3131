"""One short function for each ONNX op, grouped by topic.

A function takes inputs by position and attributes by keyword, under ONNX's names and with ONNX's
defaults. An argument that was an attribute before it became an input is accepted either way.
"""

from . import (  # noqa: F401  (importing a module registers its ops)
    activation,
    arithmetic,
    constants,
    control,
    convolution,
    grids,
    indexing,
    matrices,
    normalization,
    onnxruntime_fused,
    onnxruntime_quantized,
    pooling,
    pytorch_pools,
    quantization,
    randomness,
    recurrent,
    reduction,
    regions,
    resize,
    scattering,
    selection,
    shapes,
    spectra,
)
