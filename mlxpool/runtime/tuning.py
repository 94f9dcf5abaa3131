"""The choices that `mlxpool bench` found best, by GPU and class of job: a user's, and built in."""

import json
import os
import re
import tempfile
import warnings
from functools import cache
from pathlib import Path

import platformdirs
from filelock import FileLock

from mlxpool.runtime.tuning_format import UnreadableTuning, choice_of, document_of, entry_of, read
from mlxpool.schedules.choice import Choice

BUILT_IN = Path(__file__).with_name("built_in_tuning.json")


class TuningWarning(UserWarning):
    """Part of the tuning file cannot be used, and is ignored."""


def cache_folder() -> Path:
    if folder := os.environ.get("MLXPOOL_CACHE_DIR"):
        return Path(folder).expanduser()
    if folder := os.environ.get("XDG_CACHE_HOME"):
        return Path(folder).expanduser() / "mlxpool"
    return platformdirs.user_cache_path("mlxpool")


def path() -> Path:
    return cache_folder() / "tuning.json"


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
