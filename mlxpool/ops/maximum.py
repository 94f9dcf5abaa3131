"""Max pooling."""

from mlxpool.ops.extreme import Order

GREATEST = Order("max", "PoolGreatest", "reducers/maximum", best="maximum", beats="greater", sign=1)
