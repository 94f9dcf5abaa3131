"""Every call that the check may choose from."""

from mlxpool.tools.check import family, fused, imported
from mlxpool.tools.check.specimen import Specimen
from mlxpool.tools.check.windows import pool_specimens


def all_specimens() -> list[Specimen]:
    return [*pool_specimens(), *family.SPECIMENS, *imported.SPECIMENS, *fused.SPECIMENS]
