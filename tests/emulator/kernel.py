"""The stand-in for `mx.fast.metal_kernel`."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from . import node
from .buffers import Operand
from .launch import Launch, Program

# MLX declares an input with fewer elements `constant` rather than `device`.
CONSTANT_INPUT_LIMIT = 8

# Kept from import time, because callers replace the attribute with the emulator.
_mlx_metal_kernel = mx.fast.metal_kernel


# Takes a launch, its inputs, and lazy zeros shaped like its outputs.
Submit = Callable[[Launch, Sequence[mx.array], Sequence[mx.array]], None]


def _add_to_graph(launch: Launch, inputs: Sequence[mx.array], outputs: Sequence[mx.array]) -> None:
    node.attach(launch.run, launch.program.name, launch.program.source, inputs, outputs)


class EmulatedKernel:
    """Takes the arguments of `mx.fast.metal_kernel`. A call is a lazy node on a CPU stream."""

    def __init__(
        self,
        name: str,
        input_names: Sequence[str],
        output_names: Sequence[str],
        source: str,
        header: str = "",
        ensure_row_contiguous: bool = True,
        atomic_outputs: bool = False,
        compile_options: object | None = None,
        submit: Submit = _add_to_graph,
    ) -> None:
        self._mlx_kernel = _mlx_metal_kernel(
            name,
            input_names,
            output_names,
            source,
            header,
            ensure_row_contiguous,
            atomic_outputs,
            compile_options,
        )
        self._submit = submit
        self._input_names = list(input_names)
        self._output_names = list(output_names)
        self._ensure_row_contiguous = ensure_row_contiguous
        self._programs: dict[object, Program] = {}

    def __call__(
        self,
        *,
        inputs: Sequence[mx.array | float],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[mx.Dtype],
        grid: Sequence[int],
        threadgroup: Sequence[int],
        template: Sequence[tuple[str, bool | int | mx.Dtype]] | None = None,
        init_value: float | None = None,
        verbose: bool = False,
        stream: mx.Stream | mx.Device | None = None,
    ) -> list[mx.array]:
        arrays = [item if isinstance(item, mx.array) else mx.array(item) for item in inputs]
        program = self._program(arrays, output_shapes, output_dtypes, template)
        if verbose:
            print(program.source)

        outputs = [
            mx.zeros(shape, dtype, stream=stream)
            for shape, dtype in zip(output_shapes, output_dtypes, strict=True)
        ]
        launch = Launch(
            program,
            _operands(self._input_names, arrays),
            _operands(self._output_names, outputs),
            tuple(grid),
            tuple(threadgroup),
            init_value,
            self._ensure_row_contiguous,
        )
        self._submit(launch, arrays, outputs)
        return outputs

    def _program(
        self,
        inputs: list[mx.array],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[mx.Dtype],
        template: Sequence[tuple[str, bool | int | mx.Dtype]] | None,
    ) -> Program:
        """Return the source for these arguments. The key holds all that it depends on."""
        input_kinds = tuple((x.dtype, x.ndim == 0, x.size < CONSTANT_INPUT_LIMIT) for x in inputs)
        key = (input_kinds, tuple(output_dtypes), repr(template))
        if key not in self._programs:
            name, source = self._generated_source(
                inputs, output_shapes=output_shapes, output_dtypes=output_dtypes, template=template
            )
            self._programs[key] = Program(name, source)
        return self._programs[key]

    def _generated_source(self, inputs: list[mx.array], **arguments: Any) -> tuple[str, str]:
        """Return the kernel's name and source. Without Metal, MLX writes them only for export."""

        def launch(_: mx.array) -> list[mx.array]:
            stand_ins = [mx.zeros(x.shape, x.dtype) for x in inputs]
            one = (1, 1, 1)
            return self._mlx_kernel(inputs=stand_ins, grid=one, threadgroup=one, **arguments)

        events: list[dict[str, Any]] = []
        mx.export_function(events.append, launch, mx.array(0))
        kernel = next(event for event in events if event.get("name") == "CustomKernel")
        name, source = kernel["arguments"][:2]
        return name, source


metal_kernel = EmulatedKernel


def _operands(names: Sequence[str], arrays: Sequence[mx.array]) -> list[Operand]:
    return [Operand(name, x.shape, x.dtype) for name, x in zip(names, arrays, strict=True)]
