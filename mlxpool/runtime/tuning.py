"""The choices that `mlxpool bench` found best, by GPU and class of job: a user's, and built in."""

import json
import os
import re
import tempfile
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from mlxpool.schedules.choice import Choice
from mlxpool.schedules.planner import SCHEDULES

FORMAT = "mlxpool-tuning"
VERSION = 2
BUILT_IN = Path(__file__).with_name("built_in_tuning.json")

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


class TuningWarning(UserWarning):
    """Part of the tuning file cannot be used, and is ignored."""


class UnreadableTuning(ValueError):
    """The tuning file is damaged, or is not one that this release reads."""


def cache_folder() -> Path:
    if folder := os.environ.get("MLXPOOL_CACHE_DIR"):
        return Path(folder).expanduser()
    if folder := os.environ.get("XDG_CACHE_HOME"):
        return Path(folder).expanduser() / "mlxpool"
    return platformdirs.user_cache_path("mlxpool")


def path() -> Path:
    return cache_folder() / "tuning.json"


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


@cache
def saved(gpu: str) -> dict[str, Choice]:
    """The usable entries for one GPU. The file is read once a process."""
    try:
        entries = read(path()).get(gpu, {})
    except UnreadableTuning as error:
        warnings.warn(f"Ignoring {path()}: {error}", TuningWarning, stacklevel=2)
        return {}
    choices = {name: choice_of(entry) for name, entry in entries.items()}
    for name in (name for name, choice in choices.items() if choice is None):
        message = f"Ignoring {name!r} in {path()}: {entries[name]!r} is not a valid choice"
        warnings.warn(message, TuningWarning, stacklevel=2)
    return {name: choice for name, choice in choices.items() if choice}


@cache
def built_in(gpu: str) -> dict[str, Choice]:
    """The entries that ship for one GPU, and then for other chips of its generation."""
    gpus, choices = read(BUILT_IN), {}
    for name in sorted(gpus, key=lambda name: name == gpu):
        if _generation(name) == _generation(gpu):
            choices.update({job: choice_of(entry) for job, entry in gpus[name].items()})
    return {job: choice for job, choice in choices.items() if choice}


def _generation(gpu: str) -> str:
    """The base, Pro, Max and Ultra chips differ in how many cores they have, not in the cores."""
    return re.sub(r"^(Apple M\d+) .*", r"\1", gpu)


def save(gpu: str, choices: dict[str, Choice]) -> Path:
    """Adds entries, keeping all others. A file that cannot be read is set aside, never lost."""
    file = path()
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        try:
            gpus = read(file)
        except UnreadableTuning as error:
            handle, aside = tempfile.mkstemp(".json", "tuning-unreadable-", file.parent)
            os.close(handle)
            file.replace(aside)
            warnings.warn(f"Moved {file} to {aside}: {error}", TuningWarning, stacklevel=2)
            gpus = {}
        gpus.setdefault(gpu, {}).update({name: entry_of(each) for name, each in choices.items()})
        draft = file.with_suffix(".draft")
        with draft.open("w", encoding="utf-8") as stream:
            json.dump(document_of(gpus), stream, indent=1)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    saved.cache_clear()
    return file
