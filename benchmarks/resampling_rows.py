import math
import random


def draw(r):
    kind = r.choice(["nearest", "linear", "linear", "cubic", "antialias", "grid"])
    d = r.choice([1, 2, 2, 2, 2, 3]) if kind in ("nearest", "linear") else 2
    size = [
        r.choice({1: [333, 1500, 8000], 2: [14, 20, 37, 64, 128, 200, 518], 3: [8, 16, 33]}[d])
        for _ in range(d)
    ]
    ratio = r.choice(
        {"antialias": [0.125, 0.25, 0.43, 0.5, 0.7], "grid": [1]}.get(
            kind, [0.5, 0.75, 1.3, 2, 2, 2, 3.7, 4, 8][: 7 if d == 3 else 9]
        )
    )
    to, c = (
        [max(round(v * ratio), 1) for v in size],
        r.choice([1, 3, 3, 9, 21, 32, 64, 150, 256, 768]),
    )
    while c * max(math.prod(size), math.prod(to)) > 2**26:
        c //= 2
    linear = ["linear", "bilinear", "trilinear"][d - 1]
    options = {
        "nearest": dict(mode=r.choice(["nearest", "nearest-exact"])),
        "linear": dict(mode=linear, align_corners=r.random() < 0.3),
        "cubic": dict(mode="bicubic"),
        "antialias": dict(mode=r.choice(["bilinear", "bicubic"]), antialias=True),
        "grid": dict(padding_mode=r.choice(["zeros", "border"]), align_corners=False),
    }[kind]
    dtype = r.choice(["float16", "float16", "bfloat16", "float32"])
    n = max(2**28 // (4 if dtype == "float32" else 2) // (c * (math.prod(size) + math.prod(to))), 1)
    return dict(
        kind=kind, shape=[n, c, *size], to=to, options=options, last=r.random() < 0.6, dtype=dtype
    )


def rows(seed):
    r = random.Random(seed)
    return [draw(r) for _ in range(90)]
