/* Compiles the rest of a file for an instruction set, so that the build needs no flags. With
 * THROUGH_SIMDE the intrinsics are emulated instead, for testing on a machine that lacks them. */
#pragma once

#include <math.h>
#include <string.h>

#include "pool.h"
#include "program.h"

#if defined(__x86_64__) && !defined(THROUGH_SIMDE)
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
