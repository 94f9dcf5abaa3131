"""Make a machine's tuned choices part of mlxpool's built-in table.

\b
    python -m scripts.adopt_tuning m3-max.json

Each FILE is the output of `mlxpool bench --tune --json`, a report from `mlxpool check --report`, or
a tuning file. Its entries replace those for the same GPU and class. Commit the result.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from mlxpool.runtime import tuning, tuning_format


def entries_of(file: Path) -> dict[str, Any]:
    """By GPU. Raises unless there are some, and all are valid."""
    document = json.loads(file.read_bytes())
    if isinstance(document, dict) and "tuning" in document:
        document = document["tuning"]
    gpus = {gpu: entries for gpu, entries in tuning_format.entries_in(document).items() if entries}
    if not gpus:
        raise ValueError("it holds no tuned choices; make it with `mlxpool bench --tune --json`")
    for entries in gpus.values():
        for job_class, entry in entries.items():
            if tuning_format.choice_of(entry) is None:
                raise ValueError(f"the entry for {job_class!r} is not a valid choice: {entry!r}")
    return gpus


@click.command(help=__doc__)
@click.argument(
    "files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
def main(files: Sequence[Path]) -> None:
    table, adopted = tuning_format.read(tuning.BUILT_IN), []
    for file in files:
        try:
            adopted += entries_of(file).items()
        except (OSError, ValueError, RecursionError) as error:
            raise click.ClickException(f"{file}: {error}") from None
    for gpu, entries in adopted:
        table[gpu] = dict(sorted({**table.get(gpu, {}), **entries}.items()))
        click.echo(f"{gpu!r}: {len(entries)} entries adopted, {len(table[gpu])} in all")
    text = json.dumps(tuning_format.document_of(dict(sorted(table.items()))), indent=1)
    tuning.BUILT_IN.write_text(text + "\n", encoding="utf-8")
    click.echo(f"Wrote {tuning.BUILT_IN}")


if __name__ == "__main__":
    main()
