/* quickthaw.kernels.cpu._native. It trusts its one caller with the structures' pointers. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "pool.h"
#include "program.h"

typedef enum { AVX2, AVX512, AVX512_VNNI, AMX } X86Level;

#if HAS_X86_KERNELS && !defined(THROUGH_SIMDE)
#include <cpuid.h>

/* Not by __builtin_cpu_supports, which finds nothing in a library that zig has linked. */
static bool has_x86(X86Level level) {
    unsigned basic = bit_FMA | bit_F16C | bit_OSXSAVE, extended = bit_AVX2, saved = 0x06;
    if (level >= AVX512)
        extended |= bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL, saved |= 0xE0;
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basic) != basic)
        return false;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (b & extended) != extended)
        return false;
    if (level >= AVX512_VNNI && !(c & bit_AVX512VNNI))
        return false;
    if (level >= AMX && (d >> 24 & 3) != 3) /* tiles and int8, which older headers do not name */
        return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0)); /* the registers that the OS saves */
    return (a & saved) == saved;
}
#else
#define has_x86(level) true
#endif

#if HAS_AMX_KERNELS && !defined(THROUGH_SIMDE)
#include <sys/syscall.h>
enum { ASK_FOR_REGISTERS = 0x1023, TILE_REGISTERS = 18 }; /* Linux lends them on request */
#define MAY_USE_TILES (syscall(SYS_arch_prctl, ASK_FOR_REGISTERS, TILE_REGISTERS) == 0)
#else
#define MAY_USE_TILES true
#endif

#if HAS_NEON_KERNELS && defined(__linux__)
#include <sys/auxv.h>
#define HAS_DOT_PRODUCT (getauxval(AT_HWCAP) & 1 << 20) /* which older headers have no name for */
#else
#define HAS_DOT_PRODUCT true
#endif

/* NULL if this CPU cannot run them. */
static RunOps *kernels_named(const char *name) {
#if HAS_AMX_KERNELS
    if (!strcmp(name, "amx") && has_x86(AMX) && MAY_USE_TILES)
        return run_amx;
#endif
#if HAS_X86_KERNELS
    if (!strcmp(name, "avx512vnni") && has_x86(AVX512_VNNI))
        return run_avx512vnni;
    if (!strcmp(name, "avx512") && has_x86(AVX512))
        return run_avx512;
    if (!strcmp(name, "avx2") && has_x86(AVX2))
        return run_avx2;
#endif
#if HAS_NEON_KERNELS
    if (!strcmp(name, "neon") && HAS_DOT_PRODUCT)
        return run_neon;
#endif
    return strcmp(name, "portable") ? NULL : run_portable;
}

typedef struct {
    RunOps *run;
    Pool *pool;
    int threads;
    pid_t process; /* a forked child has none of the pool's threads, and must leave it alone */
} Engine;

static void destroy_engine(PyObject *capsule) {
    Engine *engine = PyCapsule_GetPointer(capsule, "engine");
    if (engine->pool && engine->process == getpid())
        pool_destroy(engine->pool);
    free(engine);
}

static PyObject *supports(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    return PyArg_ParseTuple(arguments, "s", &name) ? PyBool_FromLong(!!kernels_named(name)) : NULL;
}

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    int threads;
    if (!PyArg_ParseTuple(arguments, "si", &name, &threads))
        return NULL;
    if (!kernels_named(name) || threads < 1)
        return PyErr_Format(PyExc_ValueError, "cannot run %s on %d threads", name, threads);
    Engine *engine = malloc(sizeof *engine);
    if (!engine)
        return PyErr_NoMemory();
    *engine = (Engine){.run = kernels_named(name), .threads = threads};
    return PyCapsule_New(engine, "engine", destroy_engine);
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    const char *ops, *batch;
    Py_ssize_t ops_bytes, batch_bytes;
    int first, end;
    if (!PyArg_ParseTuple(arguments, "Oy#iiy#", &capsule, &ops, &ops_bytes, &first, &end, &batch,
                          &batch_bytes))
        return NULL;
    Engine *engine = PyCapsule_GetPointer(capsule, "engine");
    if (!engine)
        return NULL;
    if (batch_bytes != sizeof(Batch) || ((const Batch *)batch)->count > MOST_TOKENS ||
        first < 0 || end < first ||
        ops_bytes % (Py_ssize_t)sizeof(Op) || end > ops_bytes / (Py_ssize_t)sizeof(Op))
        return PyErr_Format(PyExc_ValueError, "the structures do not match program.h");
    if (!engine->pool || engine->process != getpid()) {
        engine->process = getpid();
        if (!(engine->pool = pool_create(engine->threads)))
            return PyErr_NoMemory();
    }
    PyThreadState *state = PyEval_SaveThread();
    engine->run(engine->pool, (const Op *)ops + first, end - first, (const Batch *)batch);
    PyEval_RestoreThread(state);
    return Py_BuildValue("");
}

static PyObject *pack(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer codes, panels;
    const char *description;
    Py_ssize_t description_bytes;
    if (!PyArg_ParseTuple(arguments, "y*y#w*", &codes, &description, &description_bytes, &panels))
        return NULL;
    const Matrix *matrix = (const Matrix *)description;
    if (description_bytes != sizeof(Matrix) || matrix->columns % BLOCK ||
        codes.len != (Py_ssize_t)matrix->rows * matrix->columns ||
        panels.len != (Py_ssize_t)round_up(matrix->rows, PANEL) / PANEL * matrix->panel_bytes) {
        PyErr_SetString(PyExc_ValueError, "the buffers do not fit the matrix");
    } else {
        PyThreadState *state = PyEval_SaveThread();
        pack_codes(codes.buf, matrix, panels.buf);
        PyEval_RestoreThread(state);
    }
    PyBuffer_Release(&codes);
    PyBuffer_Release(&panels);
    return PyErr_Occurred() ? NULL : Py_BuildValue("");
}

static PyMethodDef methods[] = {
    {"supports", supports, METH_VARARGS, NULL},
    {"start", start, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&module); }
