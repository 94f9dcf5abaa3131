"""`mlxpool.fuse`: traces a function, and runs each pool with its neighbours in one kernel.

function, calls, state, reach    find what a call depends on, and cache on it
tracing, graph, replay           record the call's work as a graph, and run a graph
simplify, layouts                rewrite the graph
partition, cutting, regions      cut it into kernels, which makes a `program`
formulas, transforms, writing    elementwise work, as a value and as kernel text
ops, gradients                   the kernels as ops, and their fused backward passes
"""
