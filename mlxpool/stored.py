"""Every migration of what users stored with an earlier release: pickles, and saved weights.

A pickle names classes and functions by their paths, so each path that one has held stays open.
New pickles name only public ones. `tests/stored` has the earlier releases' files.
"""

import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType, NoneType, SimpleNamespace
from typing import Any

import mlx.core as mx

from mlxpool.api.patching import patch
from mlxpool.fusion.interface import fuse


def publish(package: str) -> None:
    """Have pickles name a package's exports by their public paths, and open its retired paths."""
    module = sys.modules[package]
    for export in (getattr(module, name) for name in module.__all__):
        if callable(export):
            export.__module__ = package
    # pickle imports the package before it looks for one of its modules in `sys.modules`.
    for path, now in _RETIRED.get(package, {}).items():
        home, name = f"{package}.{path}".rsplit(".", 1)
        value = pkgutil.resolve_name(f"{package}:{now}") if isinstance(now, str) else now
        setattr(sys.modules.setdefault(home, ModuleType(home)), name, value)


def _blank_patched_layer(original: type, reduction: Any) -> Any:
    layer: Any = dict.__new__(original)
    layer._pooling_function = getattr(mx, reduction) if isinstance(reduction, str) else reduction
    return patch(layer)


def _record(kind: str) -> type:
    """Stands in for a class of the importer, as one of the records of `onnx.blueprint`."""
    return type(kind, (), {"record_of": kind})


class _Subgraph:
    """It kept no types or shapes."""

    record_of = "Subgraph"

    def __setstate__(self, state: dict[str, Any]) -> None:
        unknown = {"record_of": "Input", "element_type": 0, "shape": None, "optional": False}
        names = (*state["inputs"], *state["outputs"])
        vars(self).update(state, declared=tuple(SimpleNamespace(name=x, **unknown) for x in names))


class _Program:
    """It kept the nodes as they ran, and with free sizes also as the file has them."""

    record_of = "Blueprint"

    def __setstate__(self, state: dict[str, Any]) -> None:
        free, plain = state["free_sizes"], state["plain"]
        nodes = [*plain.preparation, *plain.nodes]
        free = free or SimpleNamespace(nodes=nodes, inputs=None, uniform={})
        vars(self).update(state, nodes=free.nodes, exported_inputs=free.inputs)
        self.uniform = free.uniform


# In each package: what a path that is gone stands for now. A string names one of its exports.
_RETIRED: dict[str, dict[str, Any]] = {
    "mlxpool": {
        "patching._new_layer": _blank_patched_layer,
        "api.patching._new_layer": _blank_patched_layer,
        **{f"api.minimum.min_pool{rank}d": f"min_pool{rank}d" for rank in (1, 2, 3)},
        "fusion.function._OwnCaches": NoneType,
        "fusion.modules._blank": lambda original: fuse(dict.__new__(original)),
    },
    "mlxpool.onnx": {
        "converter.Converter": "Converter",
        "converter._builtin_named": "Converter.builtin",
        "graph.Input": _record("Input"),
        "graph.Node": _record("Node"),
        "graph.Subgraph": _Subgraph,
        "parameters.Parameter": _record("Parameter"),
        "program.Program": _Program,
        # These are read at most by `_Program`.
        **dict.fromkeys(("batches._replaced", "batches._stretched"), _record("")),
        **dict.fromkeys(("blocks.Block", "free_sizes.FreeSizes"), _record("")),
        **dict.fromkeys(("placement.Placement", "program.Steps"), _record("")),
    },
}


def upgraded_model(state: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of an imported model under today's names."""
    return {"blueprint" if name == "program" else name: x for name, x in state.items()}


def with_untied_forms(
    parameters: Mapping[str, Any], untied: Mapping[str, Any], originals: Mapping[str, str]
) -> dict[str, Any]:
    """The first release saved each folded form of a tied weight, and equal blank vectors once.

    `untied` are the parameters that it had. This notes what stands for each of the others.
    """
    noted = dict(parameters)
    for name in parameters.keys() - untied.keys():
        original = untied.get(originals.get(name, ""))
        copy_of = original.path if original else None
        noted[name] = replace(parameters[name], copy_of=copy_of, only_if_tied=not original)
    return noted


@contextmanager
def room_for_untied_weights(model: Any, saved: dict[str, mx.array]) -> Iterator[None]:
    """Completes such saved weights, and gives the model a parameter for each form among them."""
    held, entries = model.held_parameters(), model.blueprint.parameters.items()
    untied = [entry for name, entry in entries if name not in held and entry.path in saved]
    for entry in held.values():
        if entry.copy_of in saved:
            saved.setdefault(entry.path, saved[entry.copy_of])
        elif untied and entry.only_if_tied:
            saved.setdefault(entry.path, model[entry.group][entry.key])
    for entry in untied:
        model[entry.group][entry.key] = mx.zeros(entry.shape)
    try:
        yield
    except ValueError:
        for entry in untied:
            del model[entry.group][entry.key]
        raise
