"""An ONNX graph as an `mlx.nn.Module`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module  # to strict mypy, mlx.nn.Module is Any

from mlxpool import stored
from mlxpool.fusion.capture.trust import refusing
from mlxpool.runtime import backends

from .blueprint import Blueprint, Steps, build_blueprint, from_records
from .graph.dtypes import MLX_DTYPE_OF, to_mlx
from .graph.nodes import Input
from .graph.values import ChannelsLast, Value, in_onnx_order, on_device, stored_arrays
from .passes.parameters import Parameter
from .passes.precision import Caster, Casts, precise_tensors
from .reading.files import ModelSource, read_model
from .reading.parsing import parse_graph
from .reading.support import UnsupportedModelError, find_problems
from .running.execution import Runner, run_as_written, run_node, run_nodes
from .running.inputs import bind_inputs, checked_input
from .running.tracing import unobserved
from .weights import FrozenKeys, Weights, matrix_uses

Keys = str | list[str] | None

_stop_fuse = refusing(
    "it calls an imported ONNX model, which fuses its own pools; use mx.compile for that model"
)


def load(
    model: ModelSource, *, free_sizes: bool = False, outputs: Sequence[str] | None = None
) -> "Model":
    """Import an ONNX model as an `mlx.nn.Module`.

    Args:
        model: The path of an ``.onnx`` file, or an `onnx.ModelProto`, which is left unchanged.
        free_sizes: Accept other batch and image sizes than the file declares. A call with
            another batch is right, or is refused. One with another image size warns of each node
            that has the old size baked in.
        outputs: The names of the values to return, in place of the file's outputs. What they do
            not depend on is left out, and need not be supported.

    Raises:
        UnsupportedModelError: Lists every op, attribute, mode and type that is not implemented.
        FileNotFoundError: The model file or one of its weight files is missing.
        ValueError: A file is damaged, a weight file lies outside the model's folder, or the graph
            has a cycle or asks for a constant of more than 2**32 values.
    """
    if outputs is not None:
        outputs = [outputs] if isinstance(outputs, str) else list(outputs)
        if not outputs or not all(isinstance(name, str) for name in outputs):
            raise TypeError(f"outputs must list the names of one or more values, got {outputs!r}")
    proto = read_model(model)
    graph = parse_graph(proto, outputs)
    problems = find_problems(proto, graph)
    if problems:
        raise UnsupportedModelError(problems)
    return Model(*build_blueprint(graph, free_sizes))


class Model(Module):
    """An imported graph; see `load`. Call it with its inputs to get the list of its outputs.

    Inputs go by position or by name, as MLX or NumPy arrays. Inputs and outputs have ONNX's axis
    order. The call is lazy, and works under `mx.compile` and `mlx.nn.value_and_grad`.

    Attributes:
        weights: The parameters by key. Convolution weights are stored channels-last.
        statistics: The frozen means and variances of batch norms that were not folded.
    """

    def __init__(self, blueprint: Blueprint, values: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.blueprint = blueprint
        arrays: dict[str, dict[str, mx.array]] = {"weights": {}, "statistics": {}}
        for name, x in values.items():
            entry = blueprint.parameters[name]
            in_order = np.moveaxis(x, 1, -1) if entry.channels_last else x
            arrays[entry.group][entry.key] = to_mlx(in_order)
        uses = matrix_uses(blueprint.graph(), (name for name in values if values[name].ndim == 2))
        matrices = {blueprint.parameters[name].key: use for name, use in uses.items()}
        self.weights, self.statistics = Weights(arrays["weights"], matrices), arrays["statistics"]
        self._mark_weights()
        self._no_grad.add("statistics")
        self.weights.freeze(keys=list(self.weights._no_grad.buffers))
        if backends.on_gpu() and backends.gpu_name() == "cuda":
            # An array made on the host stays in managed memory, which kernels read more slowly.
            mx.eval(self.apply(lambda weight: weight * 1).parameters())

    @property
    def declared_inputs(self) -> list[Input]:
        """Each input's name, ONNX element type and shape, and whether it may be left out."""
        return list(self.blueprint.inputs)

    @property
    def input_names(self) -> list[str]:
        """The names of the inputs, in the order the call takes them."""
        return [value.name for value in self.blueprint.inputs]

    @property
    def output_names(self) -> list[str]:
        """The names of the outputs, in the order the call returns them."""
        return list(self.blueprint.outputs)

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> list[mx.array]:
        _stop_fuse()
        return self.run_with(run_node, *inputs, **named_inputs)

    def checked_inputs(self, /, *inputs: Any, **named_inputs: Any) -> dict[str, Value]:
        """A call's inputs by name: NumPy arrays where they decide a shape, otherwise MLX arrays."""
        blueprint, casts = self.blueprint, self._casts()
        arguments = bind_inputs(blueprint.inputs, inputs, named_inputs, blueprint.named_inputs)
        return {
            x.name: checked_input(x, argument, x.name in blueprint.placement.on_host, casts)
            for x, argument in arguments.items()
        }

    def run_with(self, runner: Runner, /, *inputs: Any, **named_inputs: Any) -> list[mx.array]:
        """Call the model with `runner` in charge of each node, to watch the nodes as they run."""
        arguments = self.checked_inputs(*inputs, **named_inputs)
        blueprint, mapped = self.blueprint.for_call(arguments)
        if mapped is None:
            return self._run(blueprint, runner, arguments)
        return mapped.joined([self._run(blueprint, runner, x) for x in mapped.samples(arguments)])

    def _run(
        self, blueprint: Blueprint, runner: Runner, arguments: dict[str, Value]
    ) -> list[mx.array]:
        steps = blueprint.fused if backends.choose().has_kernels else blueprint.plain
        try:
            values, runner = self.prepared(steps, runner, arguments)
            run_nodes(steps.nodes, values, runner, steps.last_reads)
        except (ValueError, TypeError) as error:
            raise self.error_as_written(blueprint, arguments) or error from error.__cause__
        return [in_onnx_order(on_device(values[name])) for name in blueprint.outputs]

    def error_as_written(
        self, blueprint: Blueprint, arguments: dict[str, Value]
    ) -> Exception | None:
        """Rewrites move, join and transpose nodes. An error should name the file's own."""
        values = {**blueprint.constants, **self._parameter_values(), **arguments}
        try:
            unobserved(run_nodes, blueprint.nodes, values, run_as_written)
        except (ValueError, TypeError) as error:
            return error
        return None

    def prepared(
        self, steps: Steps, runner: Runner, arguments: dict[str, Value]
    ) -> tuple[dict[str, Value], Runner]:
        """The tensors that a call starts from, and `runner` as it has to run the nodes."""
        if casts := self._casts():
            runner = caster = Caster(casts, steps.precise, runner)
            arguments = {
                name: caster.cast(x, name in steps.precise) for name, x in arguments.items()
            }
        values = {**steps.constants, **self._parameter_values(), **arguments}
        run_nodes(steps.preparation, values, runner)
        # Once evaluated, these are constants to mx.compile, which would otherwise repeat their
        # making in every call. MLX refuses if a transformation is tracing the parameters.
        with suppress(ValueError):
            mx.async_eval(stored_arrays(x for name, x in values.items() if name not in arguments))
        return values, runner

    def freeze(self, *, recurse: bool = True, keys: Keys = None, strict: bool = False) -> "Model":
        """Freeze parameters as any module does. A key may start with ``weights.``."""
        return self._set_frozen(Module.freeze, keys, strict)

    def unfreeze(self, *, recurse: bool = True, keys: Keys = None, strict: bool = False) -> "Model":
        """Unfreeze parameters as any module does. A buffer stays frozen unless it is named."""
        return self._set_frozen(Module.unfreeze, keys, strict)

    def load_weights(
        self, file_or_weights: str | list[tuple[str, mx.array]], strict: bool = True
    ) -> "Model":
        """Load weights as any module does, also those saved with a tied weight's forms apart."""
        is_file = isinstance(file_or_weights, str)
        saved = dict(mx.load(file_or_weights) if is_file else file_or_weights)  # type: ignore
        with stored.room_for_untied_weights(self, saved):
            super().load_weights(list(saved.items()), strict)
        return self

    def _set_frozen(self, change: Any, keys: Keys, strict: bool) -> "Model":
        """`weights` is a module only to take part in MLX's machinery, so this always recurses."""
        if keys is not None:
            keys = [
                key.removeprefix("weights.") for key in ([keys] if isinstance(keys, str) else keys)
            ]
        change(self, keys=keys, strict=strict)
        return self

    def held_parameters(self) -> dict[str, Parameter]:
        """By tensor name: where each parameter is kept, and whether it trains."""
        entries = self.blueprint.parameters.items()
        return {name: entry for name, entry in entries if entry.key in self[entry.group]}

    def _parameter_values(self) -> dict[str, Value]:
        arrays = ((name, x, self[x.group][x.key]) for name, x in self.held_parameters().items())
        return {
            name: ChannelsLast(array) if x.channels_last else array for name, x, array in arrays
        }

    def _casts(self) -> Casts:
        """The type that `set_dtype` has put in place of each type of the file."""
        types, kept = {}, {}
        for x in self.blueprint.parameters.values():
            if not isinstance(array := self[x.group].get(x.key), mx.array):
                continue
            if x.group == "weights" and (given := self.weights.given_type(x.key)):
                kept[x.dtype] = given
            else:
                types[x.dtype] = array.dtype
        pairs = ((MLX_DTYPE_OF[old], new) for old, new in (kept | types).items())
        return {old: new for old, new in pairs if old != new}

    def _mark_weights(self) -> None:
        """Which stay frozen in `unfreeze`, and which keep their type in `set_dtype`."""
        precise = precise_tensors(self.blueprint.graph())
        held = {name: x for name, x in self.blueprint.parameters.items() if x.group == "weights"}
        buffers = [x.key for x in held.values() if x.buffer and x.key in self.weights]
        self.weights.mark(buffers, {x.key: x.dtype.name for k, x in held.items() if k in precise})
        self._no_grad: set[str] = FrozenKeys(self._no_grad, ["statistics"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(stored.upgraded_model(state))
        self.blueprint = from_records(self.blueprint)
        # pickle has put the weights in by now. A copy gets them later, marked as they are.
        if "weights" in self:
            self._mark_weights()

    def _extra_repr(self) -> str:
        nodes = len(self.blueprint.nodes)
        return f"inputs={self.input_names}, outputs={self.output_names}, nodes={nodes}"
