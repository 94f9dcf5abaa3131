"""Recurrent layers. The input's share of all steps is one product; the steps are unrolled."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from ...graph.axes import equal_parts
from ...graph.converter import builtin
from .activation import relu

Activation = Callable[[mx.array], mx.array]
State = list[mx.array]

_ACTIVATIONS: dict[str, Activation] = {"Sigmoid": mx.sigmoid, "Tanh": mx.tanh, "Relu": relu}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Cell:
    """What one direction of a layer needs at each step."""

    recurrence: mx.array
    bias: mx.array
    peepholes: mx.array | None
    activations: Sequence[Activation]
    linear_before_reset: bool

    def recur(self, hidden: mx.array, gates: slice = slice(None)) -> mx.array:
        return mx.addmm(self.bias[gates], hidden, self.recurrence[gates].T)


def _rnn_step(cell: _Cell, projected: mx.array, hidden: mx.array) -> State:
    return [cell.activations[0](projected + cell.recur(hidden))]


def _gru_step(cell: _Cell, projected: mx.array, hidden: mx.array) -> State:
    gate, squash = cell.activations
    width = 2 * hidden.shape[-1]
    gates, rest = slice(width), slice(width, None)
    update, reset = equal_parts(gate(projected[:, gates] + cell.recur(hidden, gates)), 2, axis=-1)
    if cell.linear_before_reset:
        candidate = squash(projected[:, rest] + reset * cell.recur(hidden, rest))
    else:
        candidate = squash(projected[:, rest] + cell.recur(reset * hidden, rest))
    return [(1 - update) * candidate + update * hidden]


def _lstm_step(cell: _Cell, projected: mx.array, hidden: mx.array, memory: mx.array) -> State:
    gate, squash_input, squash_output = cell.activations
    write, show, forget, candidate = equal_parts(projected + cell.recur(hidden), 4, axis=-1)
    peeps = None if cell.peepholes is None else equal_parts(cell.peepholes, 3)
    if peeps:
        write, forget = write + peeps[0] * memory, forget + peeps[2] * memory
    memory = gate(forget) * memory + gate(write) * squash_input(candidate)
    return [gate(show + peeps[1] * memory if peeps else show) * squash_output(memory), memory]


def _check_activations(attributes: Mapping[str, Any]) -> Iterator[str]:
    for name in set(attributes.get("activations", ())) - _ACTIVATIONS.keys():
        yield f"activation {name!r} is not supported (only {', '.join(_ACTIVATIONS)})"


def _recurrent(op_type: str, step: Callable[..., State], states: int, *defaults: str) -> None:
    @builtin(
        op_type,
        max_outputs=1 + states,
        choices={"direction": list(_DIRECTIONS), "input_forget": [0], "layout": [0, 1]},
        check=_check_activations,
    )
    def layer(
        x: mx.array,
        w: mx.array,
        r: mx.array,
        b: mx.array | None = None,
        sequence_lens: mx.array | None = None,
        initial_h: mx.array | None = None,
        initial_c: mx.array | None = None,
        p: mx.array | None = None,
        *,
        activations: Sequence[str] | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> list[mx.array]:
        """`hidden_size` repeats the shape of `r`. `layout=1` puts the batch first everywhere."""
        x = mx.swapaxes(x, 0, 1) if layout else x
        names = activations or defaults * len(r)
        blank = mx.zeros((x.shape[1], r.shape[-1]), x.dtype)
        results = []
        for index, backward in enumerate(_DIRECTIONS[direction]):
            biases = mx.zeros(2 * r.shape[1], x.dtype) if b is None else b[index]
            input_bias, bias = equal_parts(biases, 2)
            own = [_ACTIVATIONS[name] for name in names[index * len(defaults) :][: len(defaults)]]
            cell = _Cell(
                r[index], bias, None if p is None else p[index], own, bool(linear_before_reset)
            )
            state = [
                blank if given is None else mx.take(given, index, axis=layout)
                for given in (initial_h, initial_c)[:states]
            ]
            projected = mx.addmm(input_bias, x, w[index].T)
            results.append(_scan(partial(step, cell), projected, state, sequence_lens, backward))
        hiddens, *finals = zip(*results, strict=True)
        y = mx.stack(list(hiddens), axis=1)
        lasts = (mx.stack(list(final), axis=layout) for final in finals)
        return [mx.moveaxis(y, 2, 0) if layout else y, *lasts]


def _scan(
    step: Callable[..., State],
    projected: mx.array,
    state: State,
    lengths: mx.array | None,
    backward: bool,
) -> list[mx.array]:
    """The hidden state at every step, which is 0 past a sequence's end, and the final state."""
    hiddens = {}
    for time in reversed(range(len(projected))) if backward else range(len(projected)):
        updated = step(projected[time], *state)
        hiddens[time] = updated[0]
        if lengths is not None:
            within = (time < lengths)[:, None]
            hiddens[time] = mx.where(within, updated[0], 0)
            updated = [mx.where(within, new, old) for new, old in zip(updated, state, strict=True)]
        state = updated
    return [mx.stack([hiddens[time] for time in sorted(hiddens)]), *state]


_recurrent("RNN", _rnn_step, 1, "Tanh")
_recurrent("GRU", _gru_step, 1, "Sigmoid", "Tanh")
_recurrent("LSTM", _lstm_step, 2, "Sigmoid", "Tanh", "Tanh")
