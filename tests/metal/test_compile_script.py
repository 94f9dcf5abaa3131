"""The script behind the macOS job, with a stand-in for xcrun."""

import os
import sys

from click.testing import CliRunner

from mlxpool.schedules.tables import APPLE
from scripts import compile_metal
from tests import catalogue

# Finds the prelude as a compiler would, and refuses one standard.
XCRUN = """#!/bin/sh
for word; do case $word in -I*) include=${word#-I};; -std=*) standard=$word;; esac; file=$word; done
test -f "$include/$(head -n 1 "$file" | cut -d '"' -f 2)" && grep -qF '[[kernel]]' "$file" || exit 2
test "$standard" != -std=metal9 || { echo "unknown standard" >&2; exit 1; }
"""


def test_each_source_goes_to_xcrun_and_any_error_fails_the_job(tmp_path, monkeypatch):
    (tmp_path / "xcrun").write_text(XCRUN)
    (tmp_path / "xcrun").chmod(0o755)
    few = catalogue.every_kernel(APPLE, problems=2)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(catalogue, "every_kernel", lambda table: few)
    folder = tmp_path / "sources"

    result = CliRunner().invoke(compile_metal.main, [str(folder)])
    count = len(list(folder.glob("*.metal")))
    assert count >= 2
    assert (result.exit_code, result.output) == (
        0,
        f"{count} of {count} kernels compile, with Apple's compiler.\n",
    )
    result = CliRunner().invoke(compile_metal.main, ["--std=metal3.1", "--std=metal9", str(folder)])
    assert (result.exit_code, result.output.count("metal9: unknown standard")) == (1, count)
