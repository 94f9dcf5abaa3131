"""Every public op has a record, and a record has what its readers need."""

import inspect

import pytest

import mlxpool
from mlxpool import reference
from mlxpool.schedules import tables
from mlxpool.tools.cases import ALL_RECORDS, RECORDS_BY_MODULE
from tests.records import PUBLIC, PUBLIC_OPS, drawn, each_record


def functions_of(record):
    return {case.function for case in [*record.grid()] or record.examples}


def test_every_public_op_is_in_a_record():
    assert {name for record in PUBLIC.values() for name in functions_of(record)} == PUBLIC_OPS


def test_no_name_stands_twice():
    records = [record for each in RECORDS_BY_MODULE.values() for record in each]
    workloads = [name for record in records for name in record.workloads]
    assert len(records) == len(ALL_RECORDS)
    assert len({*workloads, *RECORDS_BY_MODULE}) == len(workloads) + len(RECORDS_BY_MODULE)


@pytest.mark.parametrize("name", sorted(PUBLIC_OPS))
def test_the_reference_takes_the_same_arguments(name):
    ours, theirs = (inspect.signature(getattr(each, name)) for each in (mlxpool, reference))
    wanted = [each for each in ours.parameters.values() if each.name not in ("stream", "key")]
    assert [(each.name, each.default) for each in theirs.parameters.values()] == [
        (each.name, each.default) for each in wanted
    ]


@each_record()
def test_random_calls_reach_each_function_and_have_kernels_at_real_sizes(record):
    assert {drawn(record, seed).case.function for seed in range(40)} == functions_of(record)
    assert all(drawn(record, seed, real=True).applied().jobs(tables.APPLE) for seed in range(3))


@each_record([name for name in PUBLIC if PUBLIC[name] not in RECORDS_BY_MODULE["windows"]])
def test_an_op_that_no_option_of_bench_describes_has_a_workload(record):
    assert record.workloads
