"""Min pooling."""

from mlxpool.ops.extreme import Order

LEAST = Order("min", "PoolLeast", "reducers/minimum", best="minimum", beats="less", sign=-1)
