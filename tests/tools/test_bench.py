"""`mlxpool bench` and the peers script. Clocks are faked wherever a time decides the outcome."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from click.testing import CliRunner

import mlxpool
from benchmarks.peers.results import Result, Results, markdown
from mlxpool.fusion import cache
from mlxpool.runtime import backends, gpu, tuning
from mlxpool.runtime.plain import PLAIN
from mlxpool.schedules import tables
from mlxpool.schedules.choice import Choice
from mlxpool.tools.bench import contest
from mlxpool.tools.bench.calls import Calls
from mlxpool.tools.bench.judges import WrongResult
from mlxpool.tools.bench.rows import GROUPS, WORKLOADS, named_row, window_row
from mlxpool.tools.bench.timing import Timing
from mlxpool.tools.cases import ALL_RECORDS
from mlxpool.tools.cases.fused import fused_block
from mlxpool.tools.cases.values import LAYOUTS
from mlxpool.tools.cases.windows import window_workload
from mlxpool.tools.cli import bench, main
from scripts import adopt_tuning
from tests.spy import launches

ROOT = Path(__file__).parents[2]
TINY = ("--shape", "2,6,6,8", "--kernel", "2", "--dtype", "float32")


@pytest.fixture(autouse=True)
def small_effort(monkeypatch, tmp_path):
    effort = bench.Allowance(("alexnet-3",), seconds=0, gpu_bytes=2**20, cpu_bytes=2**20)
    monkeypatch.setattr(bench, "USUAL", effort)
    monkeypatch.setenv("MLXPOOL_CACHE_DIR", str(tmp_path))
    forget_tuning()
    yield
    forget_tuning()


def forget_tuning():
    tuning.saved.cache_clear()
    tuning.built_in.cache_clear()


@pytest.fixture
def no_gpu():
    before = mx.default_device()
    mx.set_default_device(mx.cpu)
    yield
    mx.set_default_device(before)


@pytest.fixture
def clock(monkeypatch):
    """Says that a threadgroup of 64 takes `clock.first` seconds, then `clock.rematch`; others 1."""

    class Clock:
        first = rematch = 1.0

    def checked_call(this, calls, entry, checked=contest._checked_call):
        checked(this, calls, entry)
        return entry

    def timing(entry, seconds):
        seconds = seconds if entry.choice and entry.choice.threadgroup == 64 else 1.0
        return Timing(seconds, seconds)

    monkeypatch.setattr(Choice, "neighbours", lambda choice: [])  # each would compile
    monkeypatch.setattr(contest, "_checked_call", checked_call)
    monkeypatch.setattr(contest, "measure", lambda entry, _: timing(entry, Clock.first))
    monkeypatch.setattr(
        contest, "measure_in_turns", lambda pair, *_, **__: [timing(e, Clock.rematch) for e in pair]
    )
    return Clock


def run(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments)])


def report(*arguments, status=0):
    result = run("--json", *arguments)
    assert result.exit_code == status, result.output
    return json.JSONDecoder().raw_decode(result.output, result.output.index("{"))[0]


def sabotage(monkeypatch, kernels, threadgroup, effect):
    """Passes the results of every launch with that threadgroup through `effect`."""
    launcher = gpu.GpuBackend.launcher

    def sabotaged(self, plan, gpu=0):
        launch = launcher(self, plan, gpu)
        if plan.launches[0].threadgroup[0] != threadgroup:
            return launch
        return lambda inputs, stream: [effect(each) for each in launch(inputs, stream)]

    monkeypatch.setattr(gpu.GpuBackend, "launcher", sabotaged)
    monkeypatch.setattr(kernels, "_verdicts", {})  # later tests must not inherit a failure


def tuned_explanation():
    return mlxpool.explain(mlxpool.max_pool2d, mx.zeros((2, 6, 6, 8)), 2)


def test_without_a_gpu_it_says_so_and_shrinks_the_batch(no_gpu):
    result = run()
    assert result.exit_code == 0, result.output
    for text in ("threadgroups do not apply", "alexnet-3 from 4096 to 6", "mlx.nn", "winner"):
        assert text in result.output


def test_full_batch_is_kept(no_gpu, monkeypatch):
    record, workload = WORKLOADS["alexnet-3"]
    monkeypatch.setitem(WORKLOADS, "alexnet-3", (record, workload._replace(batch=9)))
    assert report("--full-batch")["sweeps"][0]["shape"] == [9, 13, 13, 256]


def test_figures_follow_from_the_time(no_gpu):
    document = report(*TINY, "--backward", "--train")
    traffic = {"forward": 576 + 144, "backward": 2 * 576 + 144, "train": 2 * (576 + 144) + 72}
    assert [each["direction"] for each in document["sweeps"]] == list(traffic)
    for each, values in zip(document["sweeps"], traffic.values(), strict=True):
        for entry in each["entries"]:
            assert entry["gb_per_s"] == pytest.approx(4 * values / entry["ms"] / 1e6)
            assert entry["share"] == pytest.approx(entry["gb_per_s"] / document["copy_gb_per_s"])
        (winner,) = (entry for entry in each["entries"] if "winner" in entry["marks"])
        assert winner["ms"] == min(entry["ms"] for entry in each["entries"])


@pytest.mark.parametrize(
    ("arguments", "peer"),
    [
        ("2,3,20 --layout channels_first --op avg --kernel 3 --padding 1", "ok"),
        ("1,4,6,6,3 --kernel 2,3,3 --stride 1 --dtype bfloat16", "ok"),
        ("5,8,8,3 --op avg --output-size 1", "ok"),
        ("5,8,8,3 --output-size 4", "ok"),
        ("5,8,8,3 --output-size 3", "skipped"),
        ("5,8,8,3 --kernel 3 --ceil-mode", "skipped"),
        ("5,8,8,3 --kernel 3 --dilation 2", "skipped"),
        ("5,8,8,3 --op min --kernel 3 --padding 1", "ok"),
        ("5,3,8,8 --op lp --norm-type 3 --kernel 2 --layout channels_first", "ok"),
        ("5,8,8,3 --op indices --kernel 3 --stride 2", "skipped"),
        ("5,8,8,3 --op indices --output-size 3", "skipped"),
        ("5,9,8,3 --op unpool --kernel 3 --stride 2 --padding 1", "skipped"),
    ],
)
def test_own_shape(no_gpu, arguments, peer):
    shape, *options = arguments.split()
    for each in report("--shape", shape, *options, "--train")["sweeps"]:
        assert each["shape"] == json.loads(f"[{shape}]")
        assert [entry["status"] for entry in each["entries"]] == ["ok", peer]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("alexnet-9", "no workload 'alexnet-9'"),
        ("--dtype int8", "--dtype"),
        ("--kernel 3", "--kernel needs --shape"),
        ("vgg-1 --shape 1,8,8,3 --kernel 2", "not both"),
        ("--shape 1,8,8,3", "needs --kernel or --output-size"),
        ("--shape 8,8 --kernel 2", "--shape needs batch"),
        ("--shape 1,0,8,3 --kernel 2", "--shape"),
        ("--shape 1,8,8,3 --kernel two", "--kernel"),
        ("--shape 1,8,8,3 --kernel 2,2,2", "2 spatial axes"),
        ("--shape 1,8,8,3 --kernel 9", "kernel_size"),
        ("--shape 1,8,8,3 --kernel 2 --output-size 2", "cannot be combined"),
        ("--shape 60000,1000,1000,1 --kernel 1", "memory"),
        ("--save", "no GPU back end"),
        ("--tune", "--tune tunes GPU kernels"),
        ("--shape 1,8,8,3 --kernel 3 --op lp --padding 1", "--op lp takes no --padding"),
        ("--shape 1,8,8,3 --kernel 3 --norm-type 3", "--op max takes no --norm-type"),
        ("--shape 1,8,8,3 --kernel 3 --op lp --norm-type inf", "finite"),
        ("--shape 1,8,8,3 --kernel 3 --op lp --norm-type 0", "--norm-type"),
        ("--shape 1,8,8,3 --kernel 3 --op unpool --ceil-mode", "takes no --ceil-mode"),
        ("--shape 1,8,8,3 --output-size 2 --op min", "--output-size needs --op"),
        ("--plot chart.txt", ".png"),
        ("--plot missing/chart.png", "does not exist"),
    ],
)
def test_bad_options_get_one_line(no_gpu, arguments, message):
    result = run(*arguments.split())
    (line,) = result.output.splitlines()
    assert result.exit_code != 0 and line.startswith("Error: ") and message in line


def test_plot(no_gpu, tmp_path):
    assert run(*TINY, "--plot", tmp_path / "chart.svg").exit_code == 0
    assert "mlx.nn" in (tmp_path / "chart.svg").read_text()


def test_plot_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "mlxpool.tools.bench.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    result = run("--plot", "chart.png")
    assert result.exit_code == 1 and "mlxpool[plot]" in result.output


def test_named_workloads_are_valid_calls():
    rows = [named_row(name, layout, "float16") for name in GROUPS["all"] for layout in LAYOUTS]
    assert len(rows) == 34
    assert all(row.problem.full.shape == row.shape for row in rows)


@pytest.mark.parametrize("sample", [0, 4])
def test_a_wrong_first_or_last_sample_is_caught(sample):
    row = window_row("max", (5, 3, 6, 6), "channels_last", "float16", kernel=2)
    with pytest.raises(WrongResult):
        Calls(row).checked(lambda x: row.case.bound()(x).at[sample, 2, 2, 2].add(0.01), "forward")


def test_a_missing_gradient_is_caught_however_small():
    row = window_row("adaptive_avg", (2, 2, 112, 112), "channels_first", "float16", output_size=1)
    with backends.using(PLAIN), pytest.raises(WrongResult, match="gradient"):
        Calls(row).checked(lambda x: row.case.bound()(mx.stop_gradient(x)), "train")


def test_wrong_indices_are_caught():
    row = window_row("indices", (2, 3, 6, 6), "channels_last", "float32", kernel=2)
    with backends.using(PLAIN), pytest.raises(WrongResult, match="indices"):
        Calls(row).checked(
            lambda x: (row.case.bound()(x)[0], row.case.bound()(x)[1] ^ 1), "forward"
        )


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in GROUPS["all"]])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_workload_has_kernels_and_shrinks(name, layout):
    full = named_row(name, layout, "float16")
    row = full.shrunk_to(2**24)
    assert row.applied().jobs(tables.APPLE)
    assert row.least_bytes() < row.least_bytes("train") and row.batch <= full.batch


def test_every_group_names_workloads():
    assert {name for names in GROUPS.values() for name in names} == set(WORKLOADS)
    assert (len(GROUPS["fused"]), len(GROUPS["family"])) == (12, 9)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["masked-pool", "stats-pool", "gem-pool", "blur-pool"])
def test_a_workload_passes_its_judge(no_gpu, name, layout):
    assert Calls(named_row(name, layout, "float32").with_batch(1)).ours("train")()


@pytest.fixture
def block(monkeypatch):
    """Registers a small fused block, or a faulty one, under the name "small"."""

    def pooled(x, bias):
        return mlxpool.avg_pool2d(mx.maximum(x + bias, 0), 2)

    def register(fault=lambda y: y):
        made = fused_block(lambda *arrays: fault(pooled(*arrays)), (2, 6, 6, 8), (8,))
        monkeypatch.setitem(WORKLOADS, "small", (ALL_RECORDS["fuse"], made._replace(peer=pooled)))
        return "small", "--dtype", "float32"

    return register


@pytest.mark.filterwarnings("error::mlxpool.FusionWarning")
def test_a_block_stays_fused_however_many_choices_are_tried(kernels, clock, block, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_TRACES", 2)
    (forward,) = report(*block())["sweeps"]
    assert len(forward["entries"]) > 3 and forward["entries"][-1]["label"] == "mx.compile"
    assert {entry["status"] for entry in forward["entries"]} == {"ok"}


@pytest.mark.parametrize(
    ("fault", "statuses"),
    [(lambda y: y * 1.1, ["failed", "failed"]), (mx.stop_gradient, ["ok", "failed"])],
)
def test_a_wrong_block_fails(no_gpu, clock, block, fault, statuses):
    contests = report(*block(fault), "--train", status=1)["sweeps"]
    assert [each["entries"][0]["status"] for each in contests] == statuses


def test_threadgroups_and_variants_are_compared(kernels):
    contests = report(*TINY, "--backward")["sweeps"]
    assert [each["task"] for each in contests] == ["pool", "winners", "spread"]
    for each in contests:
        *ours, peer = each["entries"]
        assert peer["label"] == "mlx.nn" and all("ms" in entry for entry in each["entries"])
        assert {entry["choice"]["threadgroup"] for entry in ours} >= {1, 32, 256}
        assert {entry["choice"]["variant"] for entry in ours} >= {"vector", "direct"}
    assert not tuning.path().exists()


def test_a_clear_winner_is_saved_and_used(kernels, clock):
    clock.first = clock.rematch = 0.5
    assert "Saved vector" in run(*TINY, "--save").output
    with backends.using(kernels.strict()):
        assert tuned_explanation().threadgroup == 64 and "tuned" in tuned_explanation().notes


def test_tuning_covers_training_and_can_be_built_in(kernels, clock, monkeypatch, tmp_path):
    clock.first = clock.rematch = 0.5
    document = report(*TINY, "--tune")
    assert [each["direction"] for each in document["sweeps"]] == ["forward", "train", "train"]
    assert len(tuning.saved(kernels.device_name)) == 3

    (tmp_path / "tuned.json").write_text(json.dumps(document), "utf-16")
    monkeypatch.setattr(tuning, "BUILT_IN", tmp_path / "built-in.json")
    assert CliRunner().invoke(adopt_tuning.main, [str(tmp_path / "tuned.json")]).exit_code == 0
    tuning.path().unlink()
    forget_tuning()
    with launches(kernels) as ran:
        assert "from the built-in table" in tuned_explanation().notes
        mx.eval(mx.grad(lambda x: mlxpool.max_pool2d(x, 2).sum())(mx.zeros((2, 6, 6, 8))))
    assert ran["winners"].threadgroup == ran["spread"].threadgroup == 64


def test_an_unusable_tuning_folder_is_refused_before_the_run(kernels, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MLXPOOL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    result = run(*TINY, "--save")
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and "Not a directory" in line and "MLXPOOL_CACHE_DIR" in line


def test_a_save_that_fails_later_keeps_the_report(kernels, clock, tmp_path):
    clock.first = clock.rematch = 0.5
    (tmp_path / "tuning.draft").mkdir()
    document = report(*TINY, "--save", status=1)
    assert "Nothing saved" in document["sweeps"][0]["notes"][0]
    ((entry,),) = (entries.values() for entries in document["tuning"]["gpus"].values())
    assert entry["threadgroup"] == 64


@pytest.mark.parametrize(("first", "rematch"), [(0.99, 0.99), (0.5, 1.0)])
def test_the_default_stays_unless_beaten_beyond_noise(kernels, clock, first, rematch):
    clock.first, clock.rematch = first, rematch
    assert "Nothing saved" in run(*TINY, "--save").output
    assert not tuning.path().exists()


def test_a_stale_winner_gives_way_to_the_default(kernels, clock):
    clock.first = clock.rematch = 0.5
    run(*TINY, "--save")
    clock.first = 2.0
    assert "saved" in run(*TINY, "--save").output
    (choice,) = tuning.saved(kernels.device_name).values()
    assert choice.threadgroup != 64


def test_saving_says_when_a_shrunk_batch_was_tuned(kernels, clock, monkeypatch):
    tiny = window_workload("max", (4096, 8, 6, 6), kernel=2)
    monkeypatch.setitem(WORKLOADS, "tiny", (ALL_RECORDS["max_pool"], tiny))
    monkeypatch.setattr(bench, "USUAL", bench.USUAL._replace(gpu_bytes=2304))
    output = run("tiny", "--dtype", "float32", "--save").output
    assert "What was tuned is batch 2. Batch 4096 is in another class" in output


def test_a_wrong_choice_fails_and_is_never_saved(kernels, clock, monkeypatch):
    clock.first = clock.rematch = 0.5
    sabotage(monkeypatch, kernels, 64, lambda y: y + 1)
    result = run(*TINY, "--save")
    assert result.exit_code == 1 and "FAILED" in result.output
    assert "values are wrong" in result.output and not tuning.path().exists()


def test_a_refused_threadgroup_is_no_failure(kernels, clock, monkeypatch):
    def refuse(y):
        raise ValueError("Thread group size is above the maximum allowed threads per threadgroup")

    sabotage(monkeypatch, kernels, 512, refuse)
    entries = report(*TINY)["sweeps"][0]["entries"]
    (refused,) = (entry for entry in entries if entry["status"] != "ok")
    assert refused["status"] == "refused" and refused["choice"]["threadgroup"] == 512


def test_peer_table_figures():
    times = [{"mlxpool": 1.0, "torch": 8.0, "cudnn": 2.0}, {"mlxpool": 4.0, "torch": 32.0}]
    rows = [Result("w", "channels_last", "float16", [1], 10**6, ms=ms) for ms in times]
    rows[1].blanks["cudnn"] = "it has no adaptive pooling"
    results = Results("GPU", {}, "median", {"a": 0.5, "b": 1.0}, list(times[0]), rows)
    table = re.sub(" +", " ", markdown(results))
    assert "| 4.000 | 32.000 | | 25% | 8.00x |" in table
    assert "| 50% | 4.00x |" in table and "| 25% | 2.00x |" in table
    assert "- cudnn: it has no adaptive pooling (w last)" in table


def test_peers_script_runs_and_rebuilds_its_table(tmp_path):
    def script(*arguments):
        command = [sys.executable, "-m", "benchmarks.peers", *map(str, arguments)]
        subprocess.run(command, cwd=ROOT, check=True)

    script("--cpu", "--rows", "alexnet-3:first", "--batch-scale", 0.001, "--output", tmp_path / "a")
    (row,) = Results.read(tmp_path / "a.json").rows
    assert set(row.ms) == {"mlxpool", "mlx.nn"}
    assert row.bytes == 4 * (math.prod(row.shape) + 4 * 256 * 6 * 6)
    script("--from", tmp_path / "a.json", "--output", tmp_path / "b")
    for suffix in ("md", "png"):
        assert (tmp_path / f"a.{suffix}").read_bytes() == (tmp_path / f"b.{suffix}").read_bytes()
