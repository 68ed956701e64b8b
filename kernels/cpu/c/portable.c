#define VECTOR_BYTES 16
#define RUN_OPS run_portable
#include "target.h"

#include "kernels.h"
