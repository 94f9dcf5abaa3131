"""The window attributes that convolutions and pools share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
SAME_PADDING = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
MAX_SPATIAL_AXES = 3

# For each attribute: how many values it has for one spatial axis, and the smallest allowed.
_LIMITS = {
    "kernel_shape": (1, 1),
    "strides": (1, 1),
    "dilations": (1, 1),
    "pads": (2, 0),
    "output_padding": (1, 0),
}


def check_window(
    attributes: Mapping[str, Any], max_rank: int | None = MAX_SPATIAL_AXES
) -> Iterator[str]:
    """Yield what is wrong with a node's window attributes."""
    given = {name: list(attributes[name]) for name in _LIMITS if name in attributes}
    ranks = {len(values) / _LIMITS[name][0] for name, values in given.items()}
    if len(ranks) > 1 or any(rank < 1 or not rank.is_integer() for rank in ranks):
        listed = ", ".join(f"{name}={values}" for name, values in given.items())
        yield f"each spatial axis needs one value in each attribute, and two in pads; got {listed}"
    elif max_rank is not None and max(ranks, default=0) > max_rank:
        yield f"{int(max(ranks))} spatial axes are not supported (only 1 to {max_rank})"
    for name, values in given.items():
        if min(values, default=1) < _LIMITS[name][1]:
            yield f"{name}={values} must have no value below {_LIMITS[name][1]}"
    if attributes.get("auto_pad", "NOTSET") != "NOTSET" and any(given.get("pads", ())):
        yield f"pads={given['pads']} contradicts auto_pad={attributes['auto_pad']!r}"


def per_axis(values: Sequence[int] | None, rank: int, default: int = 1) -> tuple[int, ...]:
    """An attribute that has one value for each spatial axis."""
    if values is not None and len(values) != rank:
        raise ValueError(f"the attribute value {list(values)} does not suit {rank} spatial axes")
    return (default,) * rank if values is None else tuple(values)


def pad_pairs(pads: Sequence[int] | None, rank: int) -> list[tuple[int, int]]:
    """ONNX lists every leading pad and then every trailing one; pair them up by axis."""
    if pads is not None and len(pads) != 2 * rank:
        raise ValueError(f"pads={list(pads)} must have two values for each of {rank} axes")
    return [(0, 0)] * rank if pads is None else list(zip(pads[:rank], pads[rank:], strict=True))
