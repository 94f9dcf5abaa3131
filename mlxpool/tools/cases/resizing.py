"""Resizes."""

from typing import Any

from mlxpool.tools.cases.dice import Dice
from mlxpool.tools.cases.record import Case, Record, Workload, call
from mlxpool.tools.cases.values import FIRST, Values, laid_out, normal, parts


def _draw(dice: Dice) -> Case:
    shape = dice.shape(dice.pick(1, 2, 2, 3))
    mode = dice.pick("nearest", "nearest-exact", "linear", "linear", "cubic", "area")
    options: dict[str, Any] = {"mode": mode, "layout": dice.layout}
    if mode in ("linear", "cubic"):
        options |= dice.pick({}, {"align_corners": True}, {"antialias": True})
    sizes = parts(dice.layout, shape)[2]
    if dice.pick(False, True, real=(True,)):
        ratio = dice.pick(0.3, 0.5, 1.3, 2, 3.7, real=(0.02, 0.25, 0.5, 1.3, 2))
        options["scale_factor"] = tuple(max(ratio, 1.5 / size) for size in sizes)
    else:
        options["size"] = dice.each(len(sizes), 1, [2 * size + 3 for size in sizes])
    return call("interpolate", Values(shape), **options)


def _workload(channels: int, side: int, batch: int, **options: Any) -> Workload:
    def make(batch: int, layout: str) -> Case:
        x = Values(laid_out(layout, batch, channels, side, side), normal)
        return call("interpolate", x, **options, layout=layout)

    return Workload(make, batch)


RECORDS = [
    Record(
        "interpolate",
        [
            call("interpolate", Values((2, 5, 7, 8)), (12, 9), mode="bilinear"),
            call(
                "interpolate",
                Values((2, 3, 23, 17)),
                (7, 9),
                None,
                "cubic",
                None,
                None,
                True,
                layout=FIRST,
            ),
            # One axis grows while the other is antialiased, so they go one at a time.
            call("interpolate", Values((2, 4, 19, 3)), (9, 5), mode="linear", antialias=True),
        ],
        _draw,
        {
            "upsample": _workload(128, 128, 16, scale_factor=2, mode="bilinear"),
            "thumbnail": _workload(3, 1024, 40, size=224, mode="bicubic", antialias=True),
        },
        planewise=True,
    )
]
