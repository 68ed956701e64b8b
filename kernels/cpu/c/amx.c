/* The VNNI kernels, with integer products of many tokens on Intel's tile unit. It sums one span at
 * a time, and the vectors scale those sums as add_block does, so the results have the same bits. */
#define VECTOR_BYTES 64
#define WITH_VNNI
#include "target.h"

#if HAS_AMX_KERNELS
BEGIN_TARGET("amx-tile,amx-int8,avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
#include "block.h"

enum { TOKENS = 16 }; /* the rows of a tile */
_Static_assert((int)AMX_TOKENS >= TOKENS, "a run fills at least one tile");
_Static_assert(TOKEN_GROUP % TOKENS == 0, "a whole group repeats no token");

typedef int8_t Bytes __attribute__((vector_size(VECTOR_BYTES)));

typedef struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileShapes;

/* Two tiles each of sums, activations and codes. Tiles are not renamed, so spans take turns. */
#define SHAPES(SPAN)                                                                               \
    {.palette = 1,                                                                                 \
     .row_bytes = {LINE, LINE, SPAN, SPAN, LINE, LINE},                                            \
     .rows = {TOKENS, TOKENS, TOKENS, TOKENS, SPAN / 4, SPAN / 4}}
static const TileShapes WHOLE_BLOCKS = SHAPES(BLOCK), HALF_BLOCKS = SHAPES(HALF_BLOCK);

INLINE void center_codes(const Matrix *matrix, const uint8_t *panel, int bits,
                         uint8_t *restrict bytes, Ahead *ahead) {
    const int8_t center = (int8_t)(bits == 8 ? 0 : center_of(matrix));
    for (int b = 0; b < matrix->columns / BLOCK; b++) {
        fetch(ahead);
        const uint8_t *block = panel + block_at(matrix, b);
        UNROLLED for (int step = 0; step < STEPS; step++, bytes += LINE)
            store(bytes, (Floats)((Bytes)codes_at(block, bits, step, 0) - center));
    }
    __asm__ volatile("" : : "r"(bytes) : "memory"); /* gcc does not know that tiles read memory */
}

INLINE void add_span(Floats *totals, const Ints *dots, Operands w, const Block *x, int at, int span,
                     bool has_offsets) {
    Floats scale = load(w.scales + at * PANEL);
    Floats offset = has_offsets ? load(w.offsets + at * PANEL) : splat(0);
    x += at * span / BLOCK;
    UNROLLED for (int t = 0; t < TOKENS; t++, x += w.blocks) {
        totals[t] = multiply_add(to_floats(dots[t]), scale * x->scale, totals[t]);
        if (has_offsets)
            totals[t] = multiply_add(offset, splat(x->sums[at % (BLOCK / span)]), totals[t]);
        __asm__("" : "+r"(x)); /* or sixteen pointers are kept, on the stack */
    }
}

/* Each turn multiplies one span, stores the one before, and scales the one before that. */
INLINE void sixteen_tokens(Operands w, const Block *x, float *sums, int span, bool has_offsets,
                           Ahead *ahead) {
    const int spans = w.blocks * BLOCK / span;
    Floats totals[TOKENS] = {0};
    Ints dots[2][TOKENS];
#define TURN(SUMS, ACTIVATIONS, CODES, EARLIER_SUMS)                                               \
    do {                                                                                           \
        if (at < spans) {                                                                          \
            const int8_t *activations = x[at * span / BLOCK].codes + at * span % BLOCK;            \
            _tile_zero(SUMS);                                                                      \
            _tile_loadd(ACTIVATIONS, activations, w.blocks * (int)sizeof *x);                      \
            _tile_loadd(CODES, w.codes + at * span * PANEL, LINE);                                 \
            _tile_dpbssd(SUMS, ACTIVATIONS, CODES);                                                \
        }                                                                                          \
        if (at > 0 && at <= spans)                                                                 \
            _tile_stored(EARLIER_SUMS, dots[EARLIER_SUMS], LINE);                                  \
    } while (false)
    for (int at = 0; at < spans + 2; at++) {
        if (at % 2)
            TURN(1, 3, 5, 0);
        else
            TURN(0, 2, 4, 1);
        if (at * span % BLOCK == 0)
            fetch(ahead);
        if (at >= 2)
            add_span(totals, dots[at % 2], w, x, at - 2, span, has_offsets);
    }
    UNROLLED for (int t = 0; t < TOKENS; t++)
        store(sums + t * PANEL, totals[t]);
}

static void panel_product(const Matrix *matrix, const uint8_t *panel, const Block *x, int tokens,
                          float *sums, float *scratch) {
    int factors = matrix->columns / matrix->span * PANEL;
    float *offsets = needs_offsets(matrix) ? scratch + factors : NULL;
    uint8_t *codes = (uint8_t *)(scratch + 2 * factors);
    Ahead ahead = panels_after(matrix, panel, 1, parts(tokens, TOKENS) + 1);
    expand_scales(matrix, panel, matrix->group / matrix->span, scratch, offsets);
#define CENTER(BITS)                                                                               \
    case BITS:                                                                                     \
        center_codes(matrix, panel, BITS, codes, &ahead);                                          \
        break;
    switch (matrix->bits) { EACH_NARROW_WIDTH(CENTER) CENTER(8) }

    Operands w = {codes, scratch, offsets, matrix->columns / BLOCK, STEPS * LINE};
    bool halves = matrix->span < BLOCK;
    for (int done = 0; done < tokens; done += TOKENS) {
        int first = least(done, tokens - TOKENS); /* the last tile may repeat some tokens */
        const Block *in = x + first * w.blocks;
        float *out = sums + first * PANEL;
        if (halves && offsets)
            sixteen_tokens(w, in, out, HALF_BLOCK, true, &ahead);
        else if (halves)
            sixteen_tokens(w, in, out, HALF_BLOCK, false, &ahead);
        else if (offsets)
            sixteen_tokens(w, in, out, BLOCK, true, &ahead);
        else
            sixteen_tokens(w, in, out, BLOCK, false, &ahead);
    }
}

static void amx_product(const Matrix *matrix, Panels panels, int first, int tokens, float *sums,
                        float *scratch) {
    const Block *x = (const Block *)matrix->input + first * (matrix->columns / BLOCK);
    /* Every time, since another library on this thread may have shaped the tiles for itself. */
    _tile_loadconfig(matrix->span == BLOCK ? &WHOLE_BLOCKS : &HALF_BLOCKS);
    for (int p = 0; p < panels.count; p++, sums += tokens * PANEL) {
        const uint8_t *panel = panel_at(matrix, panels.first + p * panels.step);
        panel_product(matrix, panel, x, tokens, sums, scratch);
    }
    _tile_release();
}

void run_amx(Pool *pool, const Op *ops, int count, const Batch *batch) {
    Batch with_amx = *batch;
    with_amx.amx_product = amx_product;
    run_avx512vnni(pool, ops, count, &with_amx);
}
END_TARGET
#endif
