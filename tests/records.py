"""The records of mlxpool/tools/cases, as parameters of tests."""

import pytest

import mlxpool
from mlxpool.tools.cases import ALL_RECORDS
from mlxpool.tools.cases.dice import Dice
from mlxpool.tools.cases.record import FLOATS
from mlxpool.tools.check.trials import Trial
from mlxpool.tools.check.verdict import differences

_NOT_OPS = {"explain", "exportable", "fuse", "patch", "unfuse", "unpatch", "use_backend"}
PUBLIC_OPS = {
    name
    for name in mlxpool.__all__
    if name.islower() and callable(getattr(mlxpool, name)) and name not in _NOT_OPS
}
# The records of those functions.
PUBLIC = {
    name: record
    for name, record in ALL_RECORDS.items()
    if isinstance(record.examples[0].function, str)
}
EXAMPLES = {
    f"{name}-{number}": (record, case)
    for name, record in PUBLIC.items()
    for number, case in enumerate(record.examples)
}


def each_record(names=PUBLIC):
    return pytest.mark.parametrize("record", [PUBLIC[name] for name in names], ids=list(names))


def drawn(record, seed, real=False, dtype_name=None):
    """A random trial. Successive seeds go through the floating types, from float32."""
    case = record.draw(Dice([seed, *record.name.encode()], real))
    return Trial(record, case, dtype_name or FLOATS[seed % 3], record.differentiable)


def assert_right(trial):
    """Its results and gradients, on the back end in use."""
    assert differences(trial) == [], str(trial)
