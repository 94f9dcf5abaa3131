"""Runs a user's function once, on a private copy of all that it reads, and records what it does.

The function never touches the user's own objects, so a trace has no effect on them, and no other
thread can see one. Whatever has no copy is out of its reach.

capturing    one such run: its graph, its guard and its effects
mirror       makes the copies, as the function asks for them
classes      the copies of classes
namespaces   the copies of modules
reading      how each kind of object is read
stand_ins    what stands in a copy until it is asked for, or for what cannot be copied
trust        what needs no copy, because it depends on its arguments alone
guards       each read of the real objects, to be repeated at every later call
watching     errors that it catches, and code that is no copy
calls        a function of MLX or mlxpool as one node of the graph
trees        arguments and results, apart from their arrays
"""
