"""PyTorch as the peer of every benchmark."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlxpool.core.dtypes import dtype_name, to_numpy
from mlxpool.tools.bench.rows import Row
from mlxpool.tools.bench.timing import Queue, measure
from mlxpool.tools.cases.record import Function
from mlxpool.tools.cases.values import LAST


def form_of(name: Any) -> Function | None:
    """PyTorch's counterpart of a function of mlxpool."""
    from benchmarks import torch_forms

    return getattr(torch_forms, str(name), None) or getattr(torch_forms.functional, str(name), None)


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
        return tensor.movedim(-1, 1) if row.layout == LAST else tensor

    def tensor(self, array: mx.array) -> Any:
        dtype = getattr(self.torch, dtype_name(array.dtype).rstrip("_"))
        return self.torch.from_numpy(to_numpy(array)).to(self.device, dtype)

    def planes(self, row: Row, array: mx.array) -> Any:
        """The same memory, with the channels as axis 1."""
        return self.tensor(array).movedim(-1, 1) if row.case.layout == LAST else self.tensor(array)

    def operands(self, row: Row, arrays: Sequence[mx.array]) -> list[Any]:
        """Those with as many axes as the first have channels too."""
        rank = arrays[0].ndim
        return [self.planes(row, x) if x.ndim == rank else self.tensor(x) for x in arrays]

    def ends(self, row: Row, array: mx.array) -> Any:
        """As `planes`, but with the first sample in place of all those before the last."""
        first, last = self.planes(row, mx.concatenate([array[:1], array[-1:]]))
        tensor = self.empty(row, array.shape)
        tensor[:], tensor[-1] = first, last
        return tensor

    def eager(self, row: Row) -> Function:
        """A function of the row's operands."""
        form = form_of(row.case.function)
        options = {name: value for name, value in row.case.options.items() if name != "layout"}
        return replace(row.case, options=options).bound(form)

    def compiled(self, row: Row) -> Function:
        self.torch.compiler.reset()  # past its limit on recompiling, Dynamo would run eagerly
        return self.torch.compile(self.eager(row), dynamic=False, fullgraph=True)

    def copy_bandwidth(self, array_bytes: int = 2**30) -> float:
        source = self.torch.ones(array_bytes // 4, device=self.device)
        call = partial(self.torch.empty_like(source).copy_, source)
        return 2 * array_bytes / measure(call, 0.05, self.queue).median

    def release(self) -> None:
        if self.device != "cpu":
            getattr(self.torch, self.device).empty_cache()
