"""`mlxpool.fuse`: traces a function, and runs each pool with its neighbours in one kernel.

fused, models, cache    the callable, the module, and the traces that they keep
capture/                runs the function on a copy of what it reads, and guards that
graph/                  records the call's work as a graph, rewrites it, runs it and proves it
patterns/               cuts the graph into kernels, which makes a `program`
gradients               their fused backward passes
"""
