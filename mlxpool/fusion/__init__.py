"""`mlxpool.fuse`: traces a function, and runs each pool with its neighbours in one kernel.

fused, models, cache             the callable, the module, and the traces that they keep
capture                          run the function on a copy of what it reads, and guard that
tracing, graph, replay           record the call's work as a graph, and run and prove a graph
simplify, layouts                rewrite the graph
partition, cutting, regions      cut it into kernels, which makes a `program`
formulas, transforms, writing    elementwise work, as a value and as kernel text
ops, gradients                   the kernels as ops, and their fused backward passes
"""
