"""Seeded random calls: each function gives a pool's name, x, arguments and options."""

import numpy as np

from mlxpool.api.sequences import MASKED_MODES, SEGMENT_MODES
from tests.ops.support import normal

LAYOUTS = ["channels_last", "channels_first"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def laid_out(x, layout):
    """From channels last."""
    return x if layout == "channels_last" else np.ascontiguousarray(np.moveaxis(x, -1, 1))


def _padded(rng, dtype):
    batch, length = int(rng.integers(1, 5)), pick(rng, [1, 5, 19, 70, 600])
    x = normal(rng, (batch, length, pick(rng, [1, 3, 8, 24, 76])), dtype)
    options = {"axis": pick(rng, [1, 2])}
    if rng.random() < 0.5:
        options["lengths"] = rng.integers(0, length + 1, batch)
        options["padding_side"] = pick(rng, ["left", "right"])
    return laid_out(x, LAYOUTS[options["axis"] - 1]), (batch, length), options


def masked(rng, dtype):
    x, tokens, options = _padded(rng, dtype)
    if "lengths" not in options and rng.random() < 0.9:
        weights = (rng.random(tokens) < 0.6) * rng.integers(1, 12, tokens) / 4
        options["mask"] = weights.astype(pick(rng, [bool, np.int64, np.float32]))
    return "masked_pool", x, (), {"mode": pick(rng, MASKED_MODES), **options}


def stats(rng, dtype):
    x, tokens, options = _padded(rng, dtype)
    if shape := pick(rng, [None, tokens, x.shape]):
        options["weights"] = (rng.integers(0, 8, shape) / 4).astype(np.float32)
    options |= pick(rng, [{}, {"eps": 0.25}, {"min_variance": 0.9}])
    return "stats_pool", x, (), {"correction": pick(rng, [0, 1]), **options}


def segment(rng, dtype):
    lengths = np.minimum(rng.zipf(1.4, pick(rng, [1, 6, 90])) - 1, pick(rng, [9, 3000]))
    offsets = np.cumsum([rng.integers(3), *lengths])
    x = np.round(normal(rng, (offsets[-1] + rng.integers(1, 3), pick(rng, [1, 3, 8, 40]))) * 8) / 8
    axis, mode = pick(rng, [0, 0, 1]), pick(rng, SEGMENT_MODES)
    options = {"axis": axis, "return_indices": mode in ("max", "min") and bool(rng.integers(2))}
    return "segment_pool", np.ascontiguousarray(x.T) if axis else x, (offsets, mode), options


def gem(rng, dtype):
    channels, layout = pick(rng, [1, 3, 8, 24]), pick(rng, LAYOUTS)
    x = normal(rng, (2, *pick(rng, [(7, 7), (1, 2), (40,), (3, 4, 5), (50, 41)]), channels), dtype)
    arrays = [rng.uniform(1, 6, size).astype(np.float32) for size in (1, channels)]
    options = {"layout": layout, "keepdims": bool(rng.integers(2))}
    return "gem_pool", laid_out(x, layout), (pick(rng, [3, 2.5, *arrays]),), options


def blur(rng, dtype):
    rank, layout, taps = pick(rng, [1, 2, 2]), pick(rng, LAYOUTS), int(rng.integers(1, 8))
    x = normal(rng, (2, *rng.choice([5, 6, 12, 16, 23, 40], rank), pick(rng, [1, 3, 8])), dtype)
    options = {"layout": layout, "padding": pick(rng, [None, None, taps // 2, 4])}
    args = taps, pick(rng, [1, 2, 2, 3]), pick(rng, ["reflect", "reflect", "replicate", "constant"])
    return f"blur_pool{rank}d", laid_out(x, layout), args, options


def fractional(rng, dtype):
    rank, layout, channels = pick(rng, [2, 2, 3]), pick(rng, LAYOUTS), pick(rng, [1, 3, 8])
    sizes, kernel = rng.integers(4, 90 // rank, rank), rng.integers(1, 4, rank)
    x = np.round(normal(rng, (2, *sizes, channels)) * 4) / 4
    options = {
        "output_size": rng.integers(1, sizes - kernel + 1).tolist(),
        "return_indices": bool(rng.integers(2)),
        "_random_samples": rng.random((2, channels, rank), np.float32),
        "layout": layout,
    }
    return f"fractional_max_pool{rank}d", laid_out(x, layout), (kernel.tolist(),), options


def boxes(rng, count, images, side):
    """Most are ordinary. Some hang over the image, are reversed or dwarf it."""
    corners = rng.uniform(-0.2, 0.9, (count, 2)) * side
    sides = rng.uniform(-0.1, 0.7, (count, 2)) * side * rng.choice([1, 1, 1, 4], (count, 1))
    table = np.hstack([rng.integers(0, images, (count, 1)), corners, corners + sides])
    return table.astype(np.float32)


def _regions(rng, dtype):
    layout, scale = pick(rng, LAYOUTS), pick(rng, [1.0, 0.25, 0.3])
    x = normal(rng, (2, *rng.integers(1, 15, 2), pick(rng, [1, 3, 8])), dtype)
    args = boxes(rng, pick(rng, [1, 7]), 2, 12 / scale), pick(rng, [1, 3, (2, 4)]), scale
    return laid_out(x, layout), args, {"layout": layout}


def align(rng, dtype):
    x, args, options = _regions(rng, dtype)
    args += pick(rng, [-1, -1, 1, 2]), bool(rng.integers(2))
    return "roi_align", x, args, {"mode": pick(rng, ["avg", "avg", "max"]), **options}


def rounded(rng, dtype):
    x, args, options = _regions(rng, dtype)
    return "roi_pool", np.round(x * 4) / 4, args, options


KINDS = [masked, stats, segment, gem, blur, fractional, align, rounded]
