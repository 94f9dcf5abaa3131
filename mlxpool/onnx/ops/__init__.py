"""One short function for each ONNX op, grouped by topic.

A function takes inputs by position and attributes by keyword, under ONNX's names and with ONNX's
defaults. An argument that was an attribute before it became an input is accepted either way.
"""

import importlib
import pkgutil

# Importing a module registers its ops.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
