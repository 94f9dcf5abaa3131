"""PyTorch as the peer of every benchmark."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxpool.tools.bench.timing import Queue, measure
from mlxpool.tools.bench.workloads import Pool, Row


class Torch:
    """PyTorch on one device. It is imported only when a peer needs it."""

    def __init__(self, device: str) -> None:
        # No pool of compiler processes, which would still be starting up during the timing.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        import torch
        import torch._inductor.config

        # The processes that warm the caches share the GPU, so their tuning must not be kept.
        torch._inductor.config.autotune_local_cache = False
        self.torch, self.device = torch, device
        self.queue = Queue(lambda result: None, getattr(torch, device).synchronize)

    def empty(self, row: Row, shape: Sequence[int]) -> Any:
        """A tensor indexed channels first, as PyTorch wants, with the row's layout in memory."""
        dtype = getattr(self.torch, row.dtype_name)
        tensor = self.torch.empty(tuple(shape), dtype=dtype, device=self.device)
        return tensor.movedim(-1, 1) if row.channels_last else tensor

    def batch(self, row: Row, shape: Sequence[int], samples: mx.array) -> Any:
        """The same values as `mlxpool.tools.bench.samples.whole_batch`."""
        tensor = self.empty(row, shape)
        source = self.torch.from_numpy(np.array(samples.astype(mx.float32))).to(self.device)
        tensor[:] = source[len(source) // 2]
        tensor[0], tensor[-1] = source[0], source[-1]
        return tensor

    def eager(self, row: Row) -> Pool:
        function, options = row.workload.function(self.torch.nn.functional), row.workload.options
        return lambda x: function(x, **options)

    def compiled(self, row: Row) -> Pool:
        self.torch.compiler.reset()  # past its limit on recompiling, Dynamo would run eagerly
        return self.torch.compile(self.eager(row), dynamic=False, fullgraph=True)

    def copy_bandwidth(self, array_bytes: int = 2**30) -> float:
        source = self.torch.ones(array_bytes // 4, device=self.device)
        call = partial(self.torch.empty_like(source).copy_, source)
        return 2 * array_bytes / measure(call, 0.05, self.queue).median

    def release(self) -> None:
        if self.device != "cpu":
            getattr(self.torch, self.device).empty_cache()
