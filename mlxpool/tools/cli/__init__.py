"""The `mlxpool` command."""

from typing import Any

import click

from mlxpool import __version__
from mlxpool.tools.cli.bench import bench_command
from mlxpool.tools.cli.check import check_command, info_command
from mlxpool.tools.cli.explain import explain_command
from mlxpool.tools.cli.onnx_commands import inspect_command, run_command

COMMANDS = bench_command, check_command, explain_command, info_command, inspect_command, run_command


class _TerseGroup(click.Group):
    """Reports a bad option in one line, without the usage text above it."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise click.UsageError(error.format_message()) from None


@click.group(
    cls=_TerseGroup, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="mlxpool")
def main() -> None:
    """Fast, complete pooling for MLX."""
