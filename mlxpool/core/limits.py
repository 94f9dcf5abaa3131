"""The largest problems mlxpool accepts.

Together they keep every position along an axis, padding included, within a 32-bit integer.
"""

MAX_WINDOW = 2**24  # kernel size, stride, dilation, a dilated window's span, adaptive output size
MAX_PADDING = 2**16
MAX_AXIS = 2_000_000_000  # also the number of planes, batch x channels
MAX_ELEMENTS = 2**36  # of the input, and of the output
MAX_DIVISOR = 2**31 - 1
MAX_NORM = 1024.0
