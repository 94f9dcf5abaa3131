"""Builds each SPIR-V file that a line of the input names, and then prints "done".

It runs under the private root's loader, with the standard library alone. Mesa prints the rest.
"""

import ctypes
import signal
import sys
from ctypes import byref, c_size_t, c_ulong, c_void_p
from pathlib import Path

_ALL_DEVICES, _BUILD_LOG = c_ulong(0xFFFFFFFF), 0x1183
_MOST_SECONDS = 120


def main() -> None:
    cl = ctypes.CDLL("libOpenCL.so.1")
    cl.clCreateContext.restype = cl.clCreateProgramWithIL.restype = c_void_p
    platform, device = c_void_p(), c_void_p()
    cl.clGetPlatformIDs(1, byref(platform), None)
    if cl.clGetDeviceIDs(platform, _ALL_DEVICES, 1, byref(device), None):
        sys.exit("Mesa found no M1")
    context = c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, None))
    for line in sys.stdin:
        signal.alarm(_MOST_SECONDS)
        code = Path(line.strip()).read_bytes()
        program = c_void_p(cl.clCreateProgramWithIL(context, code, c_size_t(len(code)), None))
        if cl.clBuildProgram(program, 1, byref(device), b"", None, None):
            log = ctypes.create_string_buffer(1 << 16)
            cl.clGetProgramBuildInfo(program, device, _BUILD_LOG, c_size_t(len(log)), log, None)
            print(log.value.decode())
        cl.clReleaseProgram(program)
        signal.alarm(0)
        ctypes.CDLL(None).fflush(None)
        print("\ndone", flush=True)


if __name__ == "__main__":
    main()
