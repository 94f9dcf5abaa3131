"""Running one node."""

from collections.abc import Mapping

from .converter import Converter
from .graph import Node
from .values import Value


def run_node(node: Node, converter: Converter, values: Mapping[str, Value]) -> dict[str, Value]:
    """The node's outputs by name. An error names the node and the shapes it was given."""
    inputs = [values[name] if name else None for name in node.inputs]
    try:
        outputs = converter.apply(inputs, node.attributes, node.opset, len(node.outputs))
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        shapes = ", ".join(str(tuple(value.shape)) for value in inputs if value is not None)
        kind = TypeError if isinstance(error, TypeError) else ValueError
        cause = " ".join(str(error).split())
        raise kind(f"{node}, with inputs of shape {shapes}: {cause}") from error
    return {name: output for name, output in zip(node.outputs, outputs, strict=False) if name}
