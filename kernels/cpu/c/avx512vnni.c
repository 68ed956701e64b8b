#define VECTOR_BYTES 64
#define WITH_VNNI
#define RUN_OPS run_avx512vnni
#include "target.h"

#if HAS_X86_KERNELS
BEGIN_TARGET("avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
#include "kernels.h"
END_TARGET
#endif
