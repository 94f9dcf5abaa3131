"""`mlxpool info`."""

import click

from mlxpool.tools.cli.errors import one_line_errors
from mlxpool.tools.machine import describe_machine


@click.command("info")
@one_line_errors()
def info_command() -> None:
    """Show versions, the device, the back end and the tuning file."""
    click.echo(describe_machine())
