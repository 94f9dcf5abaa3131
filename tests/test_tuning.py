"""The tuning file."""

import json
import subprocess
import sys

import pytest

import mlxpool
from mlxpool.api.explanation import problem_of
from mlxpool.runtime import tuning
from mlxpool.schedules.job import job_for
from mlxpool.schedules.launch import Choice
from tests.cases import Case
from tests.spy import launches

CASE = Case("max_pool2d", (2, 8, 9, 9), {"kernel_size": 3, "stride": 2})
NAME = "max pool float k3s2d1xk3s2d1 channels=8 rows=1n>4n plane=4^3 size=16^2"
CHOICE = Choice("vector", 64, 2, 1, 2)
# Exactly what version 1 writes. Every later release has to read it.
VERSION_1 = {
    "format": "mlxpool-tuning",
    "version": 1,
    "gpus": {
        "a GPU": {
            NAME: {
                "variant": "vector",
                "threadgroup": 64,
                "width": 2,
                "tile_h": 1,
                "tile_w": 2,
                "stage": 0,
                "team": 1,
                "parts": 1,
            }
        }
    },
}


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXPOOL_CACHE_DIR", str(tmp_path))
    tuning.saved.cache_clear()
    yield tmp_path / "tuning.json"
    tuning.saved.cache_clear()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens(file, encoding):
    file.write_text(json.dumps(VERSION_1, indent=2), encoding, newline="\r\n")
    assert tuning.saved("a GPU") == {NAME: CHOICE}
    assert tuning.saved("another GPU") == {}
    assert tuning.job_class(job_for(problem_of(CASE, CASE.input()), "pool")) == NAME


def test_a_saved_choice_is_used_and_calls_write_nothing(kernels, file):
    with launches(kernels) as ran:
        CASE.check_values()
    assert ran["pool"] != CHOICE
    assert not list(file.parent.iterdir())
    tuning.save(kernels.device_name, {NAME: CHOICE})
    with launches(kernels) as ran:
        CASE.check_values()
        assert "tuned" in mlxpool.explain(CASE, CASE.input()).notes
    assert ran["pool"] == CHOICE


def test_a_choice_that_cannot_run_its_class_warns(kernels):
    tuning.save(kernels.device_name, {NAME: Choice("gather", 64)})
    with pytest.warns(mlxpool.TuningWarning, match="cannot run"), launches(kernels) as ran:
        CASE.check_values()
    assert ran["pool"].variant == "vector"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": "mlxpool-tun', "JSON"),
        ("", "JSON"),
        ("[1, 2]", "not an mlxpool tuning file"),
        (json.dumps({**VERSION_1, "version": 2}), "version 2"),
        (json.dumps({**VERSION_1, "gpus": []}), "gpus"),
    ],
)
def test_an_unreadable_file_warns_and_is_never_lost(file, text, cause):
    file.write_text(text)
    with pytest.warns(mlxpool.TuningWarning, match=cause):
        assert tuning.saved("a GPU") == {}
    with pytest.warns(mlxpool.TuningWarning, match="Moved"):
        tuning.save("a GPU", {NAME: CHOICE})
    assert json.loads(file.read_text()) == VERSION_1
    assert [aside.read_text() for aside in file.parent.glob("tuning-unreadable-*")] == [text]


@pytest.mark.parametrize(
    "change",
    [
        {"threadgroup": 0},
        {"threadgroup": 4096},
        {"threadgroup": "64"},
        {"width": 3},
        {"stage": 2**20},
        {"variant": ["vector"]},
        {"variant": "1; evil()"},
        {"colour": 1},
    ],
)
def test_a_bad_entry_warns_and_the_others_stay(file, change):
    entries = {"bad": {**CHOICE._asdict(), **change}, NAME: CHOICE._asdict()}
    file.write_text(json.dumps({**VERSION_1, "gpus": {"a GPU": entries}}))
    with pytest.warns(mlxpool.TuningWarning, match="'bad'"):
        assert tuning.saved("a GPU") == {NAME: CHOICE}


def test_two_processes_lose_nothing():
    program = (
        "import sys; from mlxpool.runtime import tuning; from mlxpool.schedules import launch\n"
        "for i in range(25):\n"
        "    tuning.save('a GPU', {f'{sys.argv[1]}{i}': launch.Choice('direct', 1)})"
    )
    writers = [subprocess.Popen([sys.executable, "-c", program, name]) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(tuning.saved("a GPU")) == 50
