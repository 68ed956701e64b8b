#define VECTOR_BYTES 32
#define RUN_OPS run_avx2
#include "target.h"

#if HAS_X86_KERNELS
BEGIN_TARGET("avx2,fma,f16c")
#include "kernels.h"
END_TARGET
#endif
