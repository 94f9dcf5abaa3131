"""The tuning file."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import mlx.core as mx
import pytest

import mlxpool
from mlxpool.api.explanation import problem_of, problems_of
from mlxpool.runtime import tuning
from mlxpool.runtime.gpu import GpuBackend
from mlxpool.schedules import tables
from mlxpool.schedules.planner import candidates
from mlxpool.schedules.windows.direct import Direct
from mlxpool.schedules.windows.gather import Bands, Gather
from mlxpool.schedules.windows.reduce import Reduce, StagedReduce
from mlxpool.schedules.windows.strips import Strips
from mlxpool.schedules.windows.tiles import Chunked, Staged, Vector
from tests.cases import Case
from tests.catalogue import posed
from tests.records import each_record
from tests.spy import launches

CASE = Case("max_pool2d", (2, 8, 9, 9), {"kernel_size": 3, "stride": 2})
NAME = "max pool float k3s2d1xk3s2d1 channels=8 rows=1n>4n plane=4^3 size=16^2"
CHOICE = Vector(64, 1, 2, width=2)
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
K3S2 = {"kernel_size": 3, "stride": 2}
# The calls behind the entries of tuning-version-1.json.
TUNED = [
    ("avg_pool1d", (2, 50, 8), K3S2, "NLC"),
    ("avg_pool2d", (2, 55, 55, 64), K3S2, "NHWC"),
    ("avg_pool2d", (2, 8, 64, 64), {"kernel_size": 2}, "NCHW"),
    ("max_pool2d", (2, 8, 55, 55), K3S2, "NCHW"),
    ("global_avg_pool", (2, 99, 99, 64), {}, "NHWC"),
    ("global_avg_pool", (2, 64, 7, 7), {}, "NCHW"),
    ("adaptive_avg_pool2d", (2, 8, 33, 33), {"output_size": 2}, "NCHW"),
    ("max_pool2d", (2, 55, 55, 64), K3S2, "NHWC"),
    ("adaptive_avg_pool2d", (2, 33, 33, 8), {"output_size": 2}, "NHWC"),
]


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
    problem = problem_of(CASE, CASE.input())
    assert problem.op.job(problem).tuning_class == NAME


def test_a_file_that_the_first_release_wrote_loads_whole_and_survives_a_save(file):
    file.write_bytes((Path(__file__).parent / "tuning-version-1.json").read_bytes())
    expected = [
        Direct(64),
        Vector(128, 2, 1, width=8),
        Chunked(64, 1, 4, width=8),
        Staged(128, 3, 3, stage=8192),
        Reduce(256, width=8, batch=2, team=4, parts=3),
        StagedReduce(128, stage=4096, batch=8),
        Strips(128, stage=4096),
        Gather(256, width=8, turns=4),
        Bands(256, width=8),
    ]
    for _ in range(2):
        saved = tuning.saved("a GPU")
        assert list(saved.values()) == expected
        for (function, shape, arguments, layout), (name, choice) in zip(
            TUNED, saved.items(), strict=True
        ):
            pool = partial(getattr(mlxpool, function), **arguments, layout=layout)
            posed = problems_of(
                mx.grad(lambda x, pool=pool: pool(x).sum()), mx.zeros(shape, mx.float16)
            )
            jobs = {job.tuning_class: job for job in (each.op.job(each) for each in posed)}
            assert choice.plan(jobs[name])
        tuning.save("another GPU", {NAME: CHOICE})
    assert json.loads(file.read_text())["version"] == 2


def test_a_saved_choice_is_used_and_calls_write_nothing(kernels, file):
    with launches(kernels) as ran:
        CASE.check_values()
    assert ran["pool"] != CHOICE
    assert not list(file.parent.glob("tuning*"))
    tuning.save(kernels.device_name, {NAME: CHOICE})
    with launches(kernels) as ran:
        CASE.check_values()
        assert "tuned" in mlxpool.explain(CASE, CASE.input()).notes
    assert ran["pool"] == CHOICE


@each_record()
def test_every_job_of_every_pool_takes_a_saved_choice(record):
    planner = GpuBackend("metal", lambda launch, device: None, tables.APPLE)
    function, operands, _ = record.examples[0].applied(mx.float32)
    problems = posed(function, *operands)
    assert problems
    for problem in problems:
        job = problem.op.job(problem)
        default, other, *_ = candidates(job, tables.APPLE)
        tuning.save(planner.device_name, {job.tuning_class: other})
        assert planner.selection(problem, 0).choice == other != default


def test_a_choice_that_cannot_run_its_class_warns(kernels):
    tuning.save(kernels.device_name, {NAME: Gather(64)})
    with pytest.warns(mlxpool.TuningWarning, match="cannot run"), launches(kernels) as ran:
        CASE.check_values()
    assert ran["pool"].variant == "vector"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": "mlxpool-tun', "JSON"),
        ("", "JSON"),
        ("[1, 2]", "not an mlxpool tuning file"),
        (json.dumps({**VERSION_1, "version": 3}), "version 3"),
        (json.dumps({**VERSION_1, "gpus": []}), "gpus"),
    ],
)
def test_an_unreadable_file_warns_and_is_never_lost(file, text, cause):
    file.write_text(text)
    with pytest.warns(mlxpool.TuningWarning, match=cause):
        assert tuning.saved("a GPU") == {}
    with pytest.warns(mlxpool.TuningWarning, match="Moved"):
        tuning.save("a GPU", {NAME: CHOICE})
    assert tuning.saved("a GPU") == {NAME: CHOICE}
    assert [aside.read_text() for aside in file.parent.glob("tuning-unreadable-*")] == [text]


@pytest.mark.parametrize(
    "change",
    [
        {"threadgroup": 0},
        {"threadgroup": 4096},
        {"threadgroup": "64"},
        {"width": 3},
        {"variant": "tiled", "stage": 2**20},
        {"variant": ["vector"]},
        {"variant": "1; evil()"},
        {"colour": 1},
    ],
)
def test_a_bad_entry_warns_and_the_others_stay(file, change):
    good = VERSION_1["gpus"]["a GPU"][NAME]
    entries = {"bad": {**good, **change}, NAME: good}
    file.write_text(json.dumps({**VERSION_1, "gpus": {"a GPU": entries}}))
    with pytest.warns(mlxpool.TuningWarning, match="'bad'"):
        assert tuning.saved("a GPU") == {NAME: CHOICE}


def test_two_processes_lose_nothing():
    program = (
        "import sys; from mlxpool.runtime import tuning\n"
        "from mlxpool.schedules.windows import direct\n"
        "for i in range(25):\n"
        "    tuning.save('a GPU', {f'{sys.argv[1]}{i}': direct.Direct(1)})"
    )
    writers = [subprocess.Popen([sys.executable, "-c", program, name]) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(tuning.saved("a GPU")) == 50
