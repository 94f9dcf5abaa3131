"""The tuning file as JSON, in this release's format and in earlier ones."""

import json
from pathlib import Path
from typing import Any

from mlxpool.schedules.choice import Choice
from mlxpool.schedules.planner import SCHEDULES

FORMAT = "mlxpool-tuning"
VERSION = 2

# For each schedule, its fields and the version 1 fields that held them.
_VERSION_1_FIELDS = {
    "direct": {},
    "vector": {"width": "width", "tile_h": "tile_h", "tile_w": "tile_w"},
    "chunked": {"width": "width", "tile_h": "tile_h", "tile_w": "tile_w"},
    "staged": {"stage": "stage", "tile_h": "tile_h", "tile_w": "tile_w"},
    "reduce": {"width": "width", "batch": "tile_w", "team": "team", "parts": "parts"},
    "staged-reduce": {"stage": "stage", "batch": "tile_w"},
    "strips": {"stage": "stage"},
    "gather": {"width": "width", "turns": "tile_w"},
    "bands": {"width": "width"},
}
_VERSION_1_DEFAULTS = {"width": 1, "tile_h": 1, "tile_w": 1, "stage": 0, "team": 1, "parts": 1}


class UnreadableTuning(ValueError):
    """The tuning file is damaged, or is not one that this release reads."""


def _from_version_1(job_class: str, entry: Any) -> Any:
    """An entry that makes no sense stays as it is, to be reported and kept."""
    known = {"variant", "threadgroup", *_VERSION_1_DEFAULTS}
    if not isinstance(entry, dict) or not {"variant", "threadgroup"} <= entry.keys() <= known:
        return entry
    old = {**_VERSION_1_DEFAULTS, **entry}
    schedule = str(old["variant"])
    if schedule == "tiled":
        schedule = "staged" if old["stage"] else "chunked"
    elif schedule == "reduce" and old["stage"]:
        several_axes = "x" in "".join(job_class.split()[3:4])
        schedule = "strips" if several_axes else "staged-reduce"
    if schedule not in _VERSION_1_FIELDS:
        return entry
    fields = {name: old[source] for name, source in _VERSION_1_FIELDS[schedule].items()}
    return {"schedule": schedule, "threadgroup": old["threadgroup"], **fields}


def read(file: Path) -> dict[str, Any]:
    """The file's entries by GPU, in today's format and unchecked."""
    try:
        document = json.loads(file.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise UnreadableTuning(f"it cannot be read as JSON ({error})") from None
    return entries_in(document)


def entries_in(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UnreadableTuning("it is not an mlxpool tuning file")
    version, gpus = document.get("version"), document.get("gpus")
    if version not in (1, VERSION):
        raise UnreadableTuning(
            f"it has format version {version!r}, and this release reads 1 to {VERSION}"
        )
    if not isinstance(gpus, dict) or not all(isinstance(each, dict) for each in gpus.values()):
        raise UnreadableTuning('its "gpus" is not a table of entries for each GPU')
    if version == 1:
        for entries in gpus.values():
            entries.update({name: _from_version_1(name, each) for name, each in entries.items()})
    return gpus


def document_of(gpus: dict[str, Any]) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "gpus": gpus}


def entry_of(choice: Choice) -> dict[str, Any]:
    return {"schedule": choice.name, **vars(choice)}


def choice_of(entry: Any) -> Choice | None:
    try:
        fields = {**entry}
        schedule = {each.name: each for each in SCHEDULES}[fields.pop("schedule")]
        choice = schedule(**fields)
    except (TypeError, KeyError):
        return None
    return choice if choice.in_range() else None
