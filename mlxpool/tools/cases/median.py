"""Median pools."""

from mlxpool.tools.cases.dice import Dice
from mlxpool.tools.cases.record import Case, Record, Workload, call
from mlxpool.tools.cases.values import FIRST, Values, laid_out, normal, sixteenths, special


def _draw(dice: Dice) -> Case:
    rank = dice.pick(1, 2)
    kernel = dice.pick(dice.each(rank, 1, 4 if rank > 1 else 9), real=(3, 5, 7))
    padding = dice.pick(0, "same", "same", 1, ((3, 1),))
    mode = dice.pick("reflect", "reflect", "replicate", "constant")
    x = Values(dice.shape(rank, 9), dice.pick(sixteenths, special))
    stride = dice.pick(1, 1, 2, None)
    return call(f"median_pool{rank}d", x, kernel, stride, padding, mode, layout=dice.layout)


def _filter(kernel: int, channels: int, *spatial: int, batch: int) -> Workload:
    def make(n: int, layout: str) -> Case:
        x = Values(laid_out(layout, n, channels, *spatial), normal)
        return call(f"median_pool{len(spatial)}d", x, kernel, 1, kernel // 2, layout=layout)

    return Workload(make, batch)


RECORDS = [
    Record(
        "median_pool",
        [
            call("median_pool1d", Values((2, 3, 40)), 7, 1, 3, layout=FIRST),
            call("median_pool2d", Values((2, 7, 9, 8), special), 3, 1, 1),
            call("median_pool2d", Values((2, 9, 11, 3)), (2, 3), 2, 2, "constant"),
        ],
        _draw,
        # The first is Whisper's filter over attention weights, for word timing.
        {
            "median-7": _filter(7, 128, 1500, batch=700),
            "median-3x3": _filter(3, 64, 112, 112, batch=167),
        },
        exact=True,
        planewise=True,
        gradient_reads="winners",
    )
]
