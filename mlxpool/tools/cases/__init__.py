"""One record for each op: how to call it, draw its cases, judge it and count its traffic.

`check`, `bench`, the benchmarks and the tests know an op only by its record. Any module here that
has a list called RECORDS is found, and its name stands for its workloads on the command line.
"""

import importlib
import pkgutil

from mlxpool.tools.cases.record import Record

RECORDS_BY_MODULE: dict[str, list[Record]] = {
    found.name: records
    for found in pkgutil.iter_modules(__path__)
    if (records := getattr(importlib.import_module(f"{__name__}.{found.name}"), "RECORDS", []))
}
ALL_RECORDS = {record.name: record for each in RECORDS_BY_MODULE.values() for record in each}
