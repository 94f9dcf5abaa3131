"""Every migration of the pickles that earlier releases wrote of a model.

A pickle names classes and functions by their paths, so a path that one has held must stay open.
`tests/stored` lists the paths, and has pickles that name them all.
"""

import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any

from .graph import Input, Node, Subgraph

# Modules that are gone. What pickles hold of them is read, if at all, only as attributes.
_RETIRED = {
    "batches": ["_replaced", "_stretched"],
    "free_sizes": ["FreeSizes"],
}


def upgraded_program(state: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Program` from the state that any release stored for one."""
    if "plain" not in state:
        return state
    free, plain = state["free_sizes"], state["plain"]
    nodes = free.nodes if free else [*plain.preparation, *plain.nodes]
    return {
        **{name: state[name] for name in ("inputs", "named_inputs", "outputs", "constants")},
        "parameters": state["parameters"],
        "nodes": list(map(_with_declarations, nodes)),
        "exported_inputs": free.inputs if free else None,
        "uniform": free.uniform if free else {},
    }


def keep_retired_paths() -> None:
    """pickle imports this package before it looks for one of its modules in `sys.modules`."""
    for name, members in _RETIRED.items():
        path = f"{__package__}.{name}"
        module = sys.modules.setdefault(path, ModuleType(path))
        vars(module).update(dict.fromkeys(members, SimpleNamespace))


def _with_declarations(node: Node) -> Node:
    """Release 0.1 kept no types or shapes for a subgraph."""
    subgraphs = {
        name: Subgraph(
            x.inputs,
            x.outputs,
            tuple(map(_with_declarations, x.nodes)),
            tuple(Input(each, 0, None) for each in (*x.inputs, *x.outputs)),
        )
        for name, x in node.subgraphs.items()
    }
    return replace(node, attributes={**node.attributes, **subgraphs})
