"""`mlxpool check` and `mlxpool info`."""

import itertools
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import mlx.core as mx
import pytest
from click.testing import CliRunner

import mlxpool
from mlxpool.core.problem import Op
from mlxpool.cuda_fallback import launcher as cuda_launcher
from mlxpool.metal import launcher as metal_launcher
from mlxpool.metal import source
from mlxpool.runtime import tuning
from mlxpool.schedules import planner, tables
from mlxpool.schedules.planner import SCHEDULES
from mlxpool.schedules.windows.direct import Direct
from mlxpool.tools.bench.rows import WORKLOADS
from mlxpool.tools.cases import ALL_RECORDS
from mlxpool.tools.cases.record import FLOATS
from mlxpool.tools.cases.windows import INTEGERS, window_workload
from mlxpool.tools.check.covering import covering_trials
from mlxpool.tools.check.trials import variant_name
from mlxpool.tools.check.verdict import failure_of
from mlxpool.tools.cli import check, main
from scripts import adopt_tuning
from tests import catalogue
from tests.records import PUBLIC_OPS

SUBSET = ("--only", "max_unpool, max_unpool", "--only", "place: direct")


def run(*arguments, **options):
    return CliRunner().invoke(main, arguments, **options)


@pytest.fixture(params=[tables.APPLE, tables.NVIDIA], ids=["apple", "nvidia"])
def table(request):
    return request.param


def kernels_of(cases):
    plans = (choice.plan(job) for case in cases for job, choice in case.kernels)
    return {launch.kernel for plan in plans for launch in plan.launches}


def descendants(base):
    for each in base.__subclasses__():
        yield from (each, *descendants(each))


@pytest.mark.xdist_group("covering")
def test_cases_reach_every_schedule_and_kernel_file_with_few_kernels(table):
    cases, read = covering_trials(table), set()
    assert {type(choice) for case in cases for _, choice in case.kernels} == set(SCHEDULES)
    compiled = kernels_of(cases)
    assert len(compiled) <= 560
    for kernel in compiled:
        source.header(kernel, lambda name: read.add(name) or source.kernel_file(name))
    folder = Path(source.__file__).parent
    assert read == {
        str(file.relative_to(folder).with_suffix("")) for file in folder.rglob("*.metal")
    }


@pytest.mark.xdist_group("covering")
def test_cases_reach_every_op_that_has_a_kernel(table):
    reached = set()
    for trial in covering_trials(table):
        application = trial.applied()
        for training in {False, trial.gradient}:
            reached |= {type(problem.op) for problem in application.problems(table, training)}
    ours = (each for each in descendants(Op) if each.__module__.startswith("mlxpool.ops"))
    assert {each for each in ours if "job" in vars(each) and not each.__subclasses__()} <= reached


@pytest.mark.xdist_group("covering")
def test_cases_reach_every_entry_that_random_calls_do(table):
    problems = itertools.islice(catalogue.random_problems(seed=1), 400)
    plans = [each.plan for problem in problems for each in catalogue.plans(problem, table)]
    entries = {launch.kernel.entry for plan in plans for launch in plan.launches}
    assert entries <= {kernel.entry for kernel in kernels_of(covering_trials(table))}


@pytest.mark.xdist_group("covering")
def test_each_op_and_variant_meets_every_type_and_each_window_pool_both_layouts(table):
    trials, groups = covering_trials(table), defaultdict(list)
    for trial in trials:
        for name in (trial.record.name, *(variant_name(choice) for _, choice in trial.kernels)):
            groups[name].append(trial)
    for name, group in groups.items():
        assert {trial.dtype_name for trial in group} >= set(FLOATS), name
        if name in ALL_RECORDS and group[0].case.traits:
            assert {trial.case.layout for trial in group} == {"channels_last", "channels_first"}
    assert {trial.dtype_name for trial in trials} >= set(INTEGERS)
    assert {trial.case.function for trial in trials} >= PUBLIC_OPS


def test_a_case_fails_if_its_kernel_does_not_run(kernels):
    first, *_, last = covering_trials(kernels.table)
    case = first._replace(kernels=(*first.kernels, last.kernels[0]))
    assert "did not run" in failure_of(case, kernels)


def test_the_report_holds_all_that_a_bug_needs(kernels, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MLXPOOL_CACHE_DIR", str(tmp_path / "cache"))
    tiny = window_workload("avg", (2, 8, 6, 6), kernel=2)
    monkeypatch.setitem(WORKLOADS, "tiny", (ALL_RECORDS["avg_pool"], tiny))
    monkeypatch.setattr(check, "TIMED", check.Allowance(("tiny",), 0, 2**16, 2**16))
    monkeypatch.setattr(check, "LAYOUTS", ("channels_last",))
    monkeypatch.setattr(planner, "THREADGROUPS", ())
    result = run("check", *SUBSET, "--report")
    assert result.exit_code == 0, result.output
    text = (tmp_path / "mlxpool-report.json").read_text()
    report = json.loads(text)
    assert report["machine"]["MLX"] == mx.__version__ and report["device"]["device_name"]
    assert set(report["probes"].values()) == {"holds"}
    assert report["check"]["passed"] and not report["check"]["failed"]
    assert all("ms" in each["entries"][0] for each in report["bench"]["sweeps"])
    (best,) = adopt_tuning.entries_of(tmp_path / "mlxpool-report.json").values()
    assert [name.split()[:2] for name in best] == [["avg", "pool"], ["avg", "spread"]]
    assert str(tmp_path) not in text and not tuning.path().exists()


def test_a_report_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    result = run("check", "--report", str(tmp_path / "missing" / "report.json"))
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and "No such file" in line


def test_the_plain_path_passes_and_says_that_no_kernel_ran():
    result = run("check", env={"MLXPOOL_BACKEND": "mlx"})
    assert result.exit_code == 0, result.output
    assert "plain MLX path" in result.output and mx.__version__ in (result.output)


@pytest.mark.parametrize(
    "only", [("min_pool gradient", "bfloat16"), ("interpolate", "float32"), ("join", "32")]
)
def test_kernels_pass(kernels, only):
    result = run("check", "--only", only[0], "--only", f"{only[1]}, channels")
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
    assert "FAILED max_unpool" in result.output and cause in result.output


def test_listing_and_a_filter_that_matches_nothing(kernels):
    names = run("check", "--list", *SUBSET).output.splitlines()
    assert names and all("max_unpool" in name and "place: direct" in name for name in names)
    result = run("check", "--only", "no such pool")
    assert result.exit_code == 2 and result.output.count("\n") == 1


def test_info_counts_tuned_classes(kernels, monkeypatch, tmp_path):
    monkeypatch.setenv("MLXPOOL_CACHE_DIR", str(tmp_path))
    output = run("info").output
    assert f"{tmp_path / 'tuning.json'} (not made yet)" in output and kernels.name in output
    tuning.save(kernels.device_name, {"a class": Direct(64)})
    assert "1 for this GPU" in run("info").output
    tuning.saved.cache_clear()


@pytest.mark.parametrize("command", ["info", "check", "bench", "explain"])
def test_a_bad_back_end_gets_one_line(command):
    result = run(command, env={"MLXPOOL_BACKEND": "opencl"})
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and "MLXPOOL_BACKEND" in line


def test_the_module_runs_and_has_every_command():
    command = [sys.executable, "-m", "mlxpool", "--version"]
    version = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert version == f"mlxpool, version {mlxpool.__version__}\n"
    assert set(main.commands) == {"bench", "check", "explain", "info", "inspect", "run"}
