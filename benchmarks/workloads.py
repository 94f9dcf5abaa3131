"""Time the workloads of `mlxpool bench` beside PyTorch, in float16 and in both layouts.

\b
    python -m benchmarks.workloads                    # all but the plain windows' workloads
    python -m benchmarks.workloads blur-pool regions  # workloads, or groups of them

The peer of a pool over boxes is torchvision, and that of any other is torch.compile. The floor is
the time to copy the bytes that a forward pass has to read and write, which leaves out any padding.
Times are in milliseconds, and errors are against the peer in float32. It needs a CUDA GPU.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import click
import mlx.core as mx
from tabulate import tabulate

from benchmarks.pytorch import Torch, form_of
from mlxpool.tools.bench.calls import Calls
from mlxpool.tools.bench.rows import GROUPS, WORKLOADS, Row, named_row
from mlxpool.tools.bench.timing import measure_in_turns
from mlxpool.tools.cases.values import LAYOUTS
from mlxpool.tools.jobs import listed

SECONDS = 0.06


def _error(ours: Any, theirs: Any) -> float:
    return float((ours.float() - theirs.detach().float()).norm() / theirs.detach().float().norm())


def our_calls(calls: Calls) -> list[Any]:
    """Forward, and training."""
    application = calls.application

    def train(cotangent: mx.array, *operands: mx.array) -> Any:
        return application._replace(operands=operands).trained(cotangent)

    forward = partial(mx.compile(application.function), *application.operands)
    return [forward, partial(mx.compile(train), calls.cotangent, *application.operands)]


def beside_pytorch(row: Row, calls: Calls, trained: Any, pytorch: Torch) -> dict[str, float]:
    """`trained` holds our result and gradients."""
    torch, eager = pytorch.torch, pytorch.eager(row)
    x, *others = pytorch.operands(row, calls.application.operands)
    leaf, cotangent = x.detach().requires_grad_(), pytorch.planes(row, calls.cotangent)
    peer = eager if "roi" in row.record.name else pytorch.compiled(row)

    wide = [each.float() if each.is_floating_point() else each for each in (leaf, *others)]
    wanted = listed(eager(*wide))[0]
    (gradient,) = torch.autograd.grad(wanted, wide[0], cotangent.to(wanted.dtype))
    ours = (pytorch.planes(row, each[0]) for each in trained)
    errors = list(map(_error, ours, (wanted, gradient)))
    del wide, wanted, gradient

    theirs = [
        lambda: peer(x, *others),
        lambda: torch.autograd.grad(listed(peer(leaf, *others))[0], leaf, cotangent),
    ]
    for call in theirs:
        call()
    times = [1e3 * each.median for each in measure_in_turns(theirs, SECONDS, pytorch.queue)]
    names = ("Peer", "Peer's training", "error", "gradient error")
    return dict(zip(names, times + errors, strict=True))


def measure(row: Row, pytorch: Torch, bandwidth: float) -> dict[str, Any]:
    calls = Calls(row)
    mx.eval(calls.cotangent)
    ours = our_calls(calls)
    mx.eval(ours[0](), trained := ours[1]())
    forward, training = (1e3 * each.median for each in measure_in_turns(ours, SECONDS))
    floor = 1e3 * row.least_bytes() / bandwidth
    return {
        "Pool": row.name,
        "Channels": row.layout.removeprefix("channels_"),
        "Forward": forward,
        "Share": f"{floor / forward:.0%}",
        "Training": training,
        **(beside_pytorch(row, calls, trained, pytorch) if form_of(row.case.function) else {}),
    }


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, *WORKLOADS]), metavar="[NAME]...")
def main(names: Sequence[str]) -> None:
    names = names or ("sequences", "downsampling", "median", "regions")
    members = [member for name in names for member in GROUPS.get(name, [name])]
    rows = [named_row(name, layout, "float16") for name in members for layout in LAYOUTS]
    pytorch, table = Torch("cuda"), []
    bandwidth = pytorch.copy_bandwidth()
    for row in (row for row in rows if row.case.layout == row.layout):
        table.append(measure(row, pytorch, bandwidth))
        mx.clear_cache()
        pytorch.release()
    errors = [each.pop(key, 0) for each in table for key in ("error", "gradient error")]
    click.echo(tabulate(table, "keys", "github", floatfmt=".3f"))
    click.echo(f"\nThe largest relative error, of a result or a gradient, is {max(errors):.0e}.")


if __name__ == "__main__":
    main()
