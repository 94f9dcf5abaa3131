"""`mlxpool check` and `mlxpool info`."""

import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from click.testing import CliRunner

import mlxpool
from mlxpool.cuda_fallback import launcher as cuda_launcher
from mlxpool.metal import launcher as metal_launcher
from mlxpool.metal import source
from mlxpool.runtime import tuning
from mlxpool.schedules import tables
from mlxpool.schedules.direct import Direct
from mlxpool.schedules.planner import SCHEDULES
from mlxpool.tools.check.cases import FLOATS, INTEGERS, OPS
from mlxpool.tools.check.covering import covering_cases
from mlxpool.tools.cli import main

FORWARD = {"direct", "vector", "chunked", "staged"}
BACKWARD = {*FORWARD, "gather", "bands"}
FORWARD |= {"reduce", "staged-reduce", "strips", "reduce in parts"}
SUBSET = ("--only", "unpool", "--only", "float32")


def run(*arguments, **options):
    return CliRunner().invoke(main, arguments, **options)


@pytest.mark.parametrize("table", [tables.APPLE, tables.NVIDIA], ids=["apple", "nvidia"])
def test_cases_cover_everything_with_few_kernels(table):
    cases = covering_cases(table)
    kernels = [(task, name, case) for case in cases for task, name in case.variants.items()]
    assert len(kernels) <= 190
    assert {name.split()[0] for _, name, _ in kernels} == {each.name for each in SCHEDULES}
    for task in ("pool", "indices", "winners", "ties", "spread"):
        names = {name for each, name, _ in kernels if each == task}
        assert names == (BACKWARD if task == "spread" else FORWARD), task
    groups = [[case for _, each, case in kernels if each == name] for name in FORWARD | BACKWARD]
    groups += [[case for case in cases if case.op == op] for op in OPS]
    for group in groups:
        assert {case.dtype_name for case in group} >= set(FLOATS)
        assert {case.layout for case in group} == {"channels_last", "channels_first"}
    assert {case.dtype_name for case in cases} >= set(INTEGERS)
    functions = {name for name in mlxpool.__all__ if name in vars(mlxpool.api.functional)}
    assert {case.function_name for case in cases} == functions


def test_the_plain_path_passes_and_says_that_no_kernel_ran():
    result = run("check", env={"MLXPOOL_BACKEND": "mlx"})
    assert result.exit_code == 0, result.output
    assert "plain MLX path" in result.output and mx.__version__ in (result.output)


@pytest.mark.parametrize("only", [SUBSET, ("--only", "max gradient", "--only", "spread: vector")])
def test_kernels_pass(kernels, only):
    result = run("check", *only)
    assert result.exit_code == 0, result.output
    assert "by variant" in result.output and "FAILED" not in result.output


@pytest.fixture
def forget_compilations():
    def forget():
        metal_launcher.compiled.cache_clear()
        cuda_launcher.compiled.cache_clear()

    forget()
    yield
    forget()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text + "\nnot_a_type broken;\n", "not_a_type"),
        (
            lambda text: text.replace("Share{value, tap}", "Share{E(-value), tap}"),
            "values are wrong",
        ),
    ],
    ids=["compile error", "wrong result"],
)
def test_a_broken_kernel_fails(kernels, forget_compilations, monkeypatch, damage, cause):
    read = source.kernel_file
    assert damage(read("reducers/unpool")) != read("reducers/unpool")
    monkeypatch.setattr(kernels, "_verdicts", {})
    monkeypatch.setattr(
        source, "kernel_file", lambda name: damage(read(name)) if "unpool" in name else read(name)
    )
    result = run("check", *SUBSET)
    assert result.exit_code == 1
    assert "FAILED unpool" in result.output and cause in result.output


def test_listing_and_a_filter_that_matches_nothing():
    names = run("check", "--list", *SUBSET).output.splitlines()
    assert names and all("unpool" in name and "float32" in name for name in names)
    result = run("check", "--only", "median")
    assert result.exit_code == 2 and result.output.count("\n") == 1


def test_info_counts_tuned_classes(kernels, monkeypatch, tmp_path):
    monkeypatch.setenv("MLXPOOL_CACHE_DIR", str(tmp_path))
    output = run("info").output
    assert f"{tmp_path / 'tuning.json'} (not made yet)" in output and kernels.name in output
    tuning.save(kernels.device_name, {"a class": Direct(64)})
    assert "1 for this GPU" in run("info").output
    tuning.saved.cache_clear()


@pytest.mark.parametrize("command", ["info", "check", "bench"])
def test_a_bad_back_end_gets_one_line(command):
    result = run(command, env={"MLXPOOL_BACKEND": "opencl"})
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and "MLXPOOL_BACKEND" in line


def test_the_module_runs_and_has_every_command():
    command = [sys.executable, "-m", "mlxpool", "--version"]
    version = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert version == f"mlxpool, version {mlxpool.__version__}\n"
    assert set(main.commands) == {"bench", "check", "info", "inspect", "run"}
