"""The choices that ship with mlxpool, and the script that adds to them."""

import json

import pytest
from click.testing import CliRunner

from mlxpool.runtime import tuning, tuning_format
from mlxpool.schedules.windows.direct import Direct
from scripts import adopt_tuning


@pytest.fixture
def adopt(monkeypatch, tmp_path):
    def adopt(*texts):
        files = [tmp_path / f"{place}.json" for place in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_text(text)
        tuning.built_in.cache_clear()
        return CliRunner().invoke(adopt_tuning.main, list(map(str, files)))

    monkeypatch.setattr(tuning, "BUILT_IN", tmp_path / "built-in.json")
    yield adopt
    tuning.built_in.cache_clear()


def tuned(gpu, **threadgroups):
    entries = {name: tuning_format.entry_of(Direct(size)) for name, size in threadgroups.items()}
    return json.dumps(tuning_format.document_of({gpu: entries}))


def test_every_shipped_entry_is_valid():
    assert tuning.BUILT_IN.exists()
    for entries in tuning_format.read(tuning.BUILT_IN).values():
        assert all(map(tuning_format.choice_of, entries.values()))


def test_a_chip_takes_its_own_entries_and_then_its_generation_s(adopt):
    adopt(tuned("Apple M1", a=32, b=32), tuned("Apple M1 Max", a=64), tuned("Apple M10", c=32))
    adopt(tuned("Apple M1", b=128))
    assert tuning.built_in("Apple M1") == {"a": Direct(32), "b": Direct(128)}
    assert tuning.built_in("Apple M1 Max") == {"a": Direct(64), "b": Direct(128)}
    assert tuning.built_in("Apple M2") == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("alexnet-1, channels_last", "Expecting value"),
        ("[]", "not an mlxpool tuning file"),
        (tuned("Apple M1"), "no tuned choices"),
        (tuned("Apple M1", a=0), "not a valid choice"),
    ],
)
def test_one_bad_file_changes_nothing(adopt, text, cause):
    result = adopt(tuned("Apple M1", a=32), text)
    assert result.exit_code == 1 and "1.json" in result.output and cause in result.output
    assert not tuning.BUILT_IN.exists()
