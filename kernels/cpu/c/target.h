/* Compiles the rest of a file for an instruction set, so that the build needs no flags. With
 * THROUGH_SIMDE the intrinsics are emulated instead, for testing on a machine that lacks them. */
#pragma once

#include <math.h>
#include <string.h>

#include "pool.h"
#include "program.h"

#if defined(THROUGH_SIMDE) && VECTOR_BYTES > 16
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#elif HAS_X86_KERNELS && VECTOR_BYTES > 16
#include <immintrin.h>
#endif

#define PRAGMA(text) _Pragma(#text)
#if defined(THROUGH_SIMDE)
#define BEGIN_TARGET(features)
#define END_TARGET
#elif defined(__clang__)
#define BEGIN_TARGET(features)                                                                     \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#endif
