/* The flat list of ops that Python hands over. abi.py mirrors these types, field for field. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) || defined(THROUGH_SIMDE)
#define HAS_X86_KERNELS 1
#else
#define HAS_X86_KERNELS 0
#endif

/* Compilers have these headers from gcc 11 and clang 12. */
#if defined(THROUGH_SIMDE) ||                                                                      \
    (HAS_X86_KERNELS && defined(__linux__) && !defined(WITHOUT_AMX) &&                             \
     (__has_include(<amxtileintrin.h>) || __has_include(<amxintrin.h>)))
#define HAS_AMX_KERNELS 1
#else
#define HAS_AMX_KERNELS 0
#endif

#if defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
#define HAS_NEON_KERNELS 1
#else
#define HAS_NEON_KERNELS 0
#endif

enum {
    PANEL = 16,      /* rows of a matrix that are interleaved, one in each 32-bit lane */
    LINE = 4 * PANEL, /* bytes: four from each row of a panel */
    BLOCK = 32,      /* activations that share a scale */
    PAGE = 32,       /* tokens in a page of the KV cache */
    VALUE_ALIGNMENT = 32, /* a cached value is padded to a multiple of this */
    TOKEN_GROUP = 64,     /* tokens that a panel is unpacked once for */
    QUERY_TILE = 6,       /* queries that share a pass over the cache */
    STATE_COLUMNS = 32,   /* of a delta rule's state, in a tile that stays in the nearest cache */
    MOST_TOKENS = 256,    /* in a step */
    MOST_EXPERTS = 1024,
    MOST_CHOSEN = 32,
    MOST_TAPS = 16,
    READ_BYTES = 3 << 20,
};

/* Activations, rounded to int8 for the matrices of one `span` and `center`. */
typedef struct {
    int8_t codes[BLOCK];
    float scale;
    float sums[2];      /* of each span's values, for the weights' offsets */
    uint32_t starts[2]; /* cancel the weights' center: two int16 if SUMS_IN_PAIRS, else an int32 */
} Block;

typedef enum { FLOAT16, BFLOAT16, FLOAT32 } FloatType;

/* What lies at `offsets_at`. Zeros are int8, and are added to the matrix's own. */
typedef enum { NO_OFFSETS, LIKE_SCALES, ZEROS } OffsetKind;

/* A matrix is a run of panels, which packing.py describes. A panel starts with its scales. */
typedef struct {
    const uint8_t *data;
    const float *table, *bias;
    const void *input; /* Blocks if there is a span, else floats */
    float *output;
    int32_t rows, columns;
    int32_t bits; /* 0: dense */
    int32_t float_type, group, supergroup, zero, offset_kind;
    int32_t span; /* columns that are summed as integers: 16 or 32; 0 for the float kernels */
    int32_t panel_bytes, offsets_at, super_scales_at, super_offsets_at, codes_at;
    int32_t group_step, offset_step; /* bytes between groups' scales, and between their offsets */
    int32_t block_step, gap; /* bytes between blocks' codes, and further ones between groups' */
    int32_t is_inline;       /* whether each group's scales come just before its codes */
    int32_t is_e4m3;         /* whether the table is that of FP8 */
} Matrix;

typedef enum {
    EMBED,         /* rows of matrices[0] */
    RMS_NORM,      /* of each head; other: any weights, less `shift`; parameter: epsilon */
    QUANTIZE,      /* to Blocks */
    PRODUCT,       /* each matrix by its own input; other, if any, is added */
    GATED_PRODUCT, /* activation(matrices[0]) * matrices[1] */
    ROPE,          /* other: cosines, then sines, for each token */
    CACHE,         /* input: keys; other: values */
    ATTEND,        /* parameter: the scale of the scores */
    ADD,
    MULTIPLY,
    SILU,
    GELU,
    SCALE,  /* by parameter */
    SLICE,  /* `run` columns of each `period`, from `start`, of rows of `other_width` */
    GATHER, /* other: the input's column for each of the output's */
    LAYER_NORM,  /* other: the weights; bias, if any; parameter: epsilon */
    EMBED_PLACE, /* as EMBED, by each token's index */
    EXACT_GELU,
    SIGMOID,
    TANH,
    WEIGHT,      /* times other, which has `run` columns and repeats */
    PLACE,       /* to `start`, in rows of `other_width` */
    ROUTE,       /* fills routes from scores; other: any scales of the experts */
    SPREAD,      /* each token's `run` bytes, to the rows of its choices */
    COMBINE,     /* the rows of each token's choices, by their shares */
    CONVOLUTION, /* other: [column][tap], with `run` taps */
    DELTA_RULE,
    READ, /* `width` times READ_BYTES of the input, to show how quick the memory is */
} OpKind;

/* Rows that a product takes together. With experts, a matrix is that many, end to end. */
typedef struct {
    int32_t first, count, expert;
} Run;

typedef struct {
    int32_t expert, row;
    float share;
} Choice;

/* An op that has these works on a row for each choice of each token, sorted by expert. */
typedef struct {
    int32_t run_count;
    Run runs[MOST_TOKENS * MOST_CHOSEN];
    Choice choices[MOST_TOKENS * MOST_CHOSEN];
} Routes;

/* ops.delta_rule explains them. */
typedef struct {
    const float *queries, *keys, *values, *steps, *strengths, *log_rates, *step_bias;
    int32_t heads, key_heads, key_size, value_size;
} DeltaRule;

/* A buffer of floats has a row for each token, padded to a multiple of PANEL. */
typedef struct {
    const float *input, *other, *bias;
    void *output;
    const Matrix *matrices;
    /* In each page, each head has keys [dimension][token], values [token][dimension], and any
     * scales. */
    uint8_t *cache;
    float *state; /* the first slot's */
    Routes *routes;
    const DeltaRule *rule;
    int64_t page_bytes, head_bytes, slot_items;
    int32_t kind, width, matrix_count, activation;
    int32_t span, center;
    int32_t other_width, start, run, period;
    int32_t chosen, normalizes;
    int32_t head_size, frequencies, kv_heads, causal, window, is_int8;
    float parameter, shift;
} Op;

typedef struct {
    int32_t id;
    int32_t index, length; /* within its sequence, and of that sequence */
    int32_t table;         /* where its sequence's pages start in Batch.pages */
    int32_t slot, source;  /* as in its Span */
} Token;

/* The panels first, first + step, and so on: streams, or else a tile's neighbours. */
typedef struct {
    int first, step, count;
} Panels;

/* Fills sums [panel][token][row]. */
typedef void Product(const Matrix *matrix, Panels panels, int first, int tokens, float *sums,
                     float *scratch);

typedef struct {
    const Token *tokens;
    const int32_t *pages;
    uint8_t *scratch;
    int64_t scratch_bytes; /* for each thread */
    int32_t count;
    Product *amx_product; /* NULL, unless run_amx sets it */
} Batch;

static inline int round_up(int value, int multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

static inline int parts(int count, int size) { return (count + size - 1) / size; }
static inline int least(int a, int b) { return a < b ? a : b; }
static inline int greatest(int a, int b) { return a > b ? a : b; }
static inline size_t stride_of(int width) { return (size_t)round_up(width, PANEL); }

/* From the start of a panel. */
static inline int block_at(const Matrix *matrix, int block) {
    int gaps = matrix->gap ? block * BLOCK / matrix->group : 0;
    return matrix->codes_at + block * matrix->block_step + gaps * matrix->gap;
}

typedef struct Pool Pool;
typedef void RunOps(Pool *pool, const Op *ops, int count, const Batch *batch);

/* One source, compiled for each instruction set. run_amx adds to run_avx512vnni. */
RunOps run_portable, run_avx2, run_avx512, run_avx512vnni, run_amx, run_neon;

void pack_codes(const uint8_t *codes, const Matrix *matrix, uint8_t *panels);
