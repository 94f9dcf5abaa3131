// The part of Metal's language and library that the emulator models. Section numbers are those of
// the Metal Shading Language Specification, version 4.1.
//
// Each kernel is compiled twice against this header: as C++ for OpenCL, to check types and address
// spaces, and as plain C++, to run. No C library is included, so a kernel cannot lean on one.
#pragma once

#include "interface.h"
#include "metal_types.h"
#include "metal_math.h"
#include "metal_compute.h"
#ifndef __OPENCL_CPP_VERSION__
#include "alignment.h"
#endif

namespace metal {
// Declared so that a kernel's own type of the same name is ambiguous, as it is on a Mac.
struct access; struct address; struct array; struct array_ref; struct atomic; struct bias;
struct component; struct coord; struct depth2d; struct extents; struct filter; struct level;
struct matrix; struct mesh; struct sampler; struct tensor;
struct texture1d; struct texture2d; struct texture3d; struct thread_scope; struct uniform;
}  // namespace metal

// MLX's prelude does this.
using namespace metal;
