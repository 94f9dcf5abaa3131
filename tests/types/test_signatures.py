"""What a type checker is told is what runs."""

import inspect
from types import SimpleNamespace
from typing import Any, get_args, get_origin

import pytest
from typing_extensions import get_overloads

import mlxpool
from mlxpool.api import points, ranks, resizing
from tests.types import program

PUBLIC = [getattr(x, name) for x in (mlxpool, mlxpool.onnx) for name in x.__all__]
FUNCTIONS = [each for each in PUBLIC if inspect.isfunction(each)]
LAYERS = [getattr(mlxpool.nn, name) for name in mlxpool.nn.__all__]
PROTOCOLS = {
    "max_pool": "ExtremePool",
    "min_pool": "ExtremePool",
    "adaptive_max_pool": "AdaptiveMaxPool",
    "fractional_max_pool": "FractionalMaxPool",
}


def parameters(function):
    return {name: x for name, x in inspect.signature(function).parameters.items() if name != "self"}


def overloads(function):
    """They are filed under the module that defines them, which `__module__` no longer names."""
    module, name = function.__globals__["__name__"], function.__name__
    if name[:-2] in PROTOCOLS:
        module, name = ranks.__name__, f"{PROTOCOLS[name[:-2]]}.__call__"
    return get_overloads(SimpleNamespace(__module__=module, __qualname__=name))


@pytest.mark.parametrize(
    "function",
    [each for each in FUNCTIONS if "return_indices" in parameters(each)],
    ids=lambda function: function.__name__,
)
def test_overloads_differ_from_their_function_only_in_return_indices(function):
    actual = parameters(function)
    assert len(overloads(function)) == 3
    for told in map(parameters, overloads(function)):
        flag = told["return_indices"].replace(annotation=bool, default=False)
        assert list((told | {"return_indices": flag}).values()) == list(actual.values())


def test_everything_public_names_its_result_and_its_choices():
    methods = [method for layer in LAYERS for method in (layer.__init__, layer.__call__)]
    for function in FUNCTIONS + methods:
        assert inspect.signature(function).return_annotation not in (Any, inspect.Signature.empty)
        for name, parameter in parameters(function).items():
            if name.endswith(("mode", "layout", "ties", "side")):
                assert str not in (parameter.annotation, *get_args(parameter.annotation)), function


def test_a_layer_that_can_return_indices_is_generic_in_that():
    for layer in LAYERS:
        if "return_indices" in parameters(layer):
            assert get_origin(layer[bool]) is layer and layer.__parameters__


def test_the_modes_that_are_told_are_those_that_run():
    assert get_args(resizing.ResizeMode) == tuple(resizing.MODES)
    assert get_args(points.GridMode) == tuple(points.TAPS)


def test_the_typed_program_runs():
    program.functions(True)
    program.layers(False)
    program.tools()
