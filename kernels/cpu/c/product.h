/* A panel times some tokens. Whatever the shape of the tile, each sum goes through the same
 * operations in the same order, so a token's result never depends on the batch around it. */
#pragma once

#include "panel.h"

enum {
    TILE = 8 / SLICES, /* tokens at a time: as many as the registers hold */
    PREFETCH_BYTES = 2048,
};

typedef struct {
    const uint8_t *codes;
    const float *scales, *offsets; /* for each span; offsets may be NULL */
    int blocks;
    int lookahead; /* bytes from the codes in use to those to prefetch */
    int advance;   /* bytes of the panel for each block, scales included */
} Operands;

/* Up to 6 bits, a span's products are summed in 16 bits and widened once. The sum may wrap on
 * the way, but Block.starts centers the codes, so its end fits: 16 * 16 * 127 at 5 bits, and at
 * 6 bits, whose span is half as long, 8 * 32 * 127. `wide` codes are signed bytes instead. */
INLINE void integer_tile(const Operands *w, const Block *x, float *restrict sums, int tokens,
                         int bits, bool wide, int span, bool streaming) {
    Floats totals[TILE][SLICES] = {0};
    const uint8_t *block = w->codes, *ahead = w->codes + w->lookahead;
    const float *scales = w->scales, *offsets = w->offsets;
    const int blocks = w->blocks, advance = w->advance;
    for (int b = 0; b < blocks; b++, x++, block += bits * LINE, ahead += advance) {
        if (streaming)
            UNROLLED for (int line = 0; line <= bits; line++)
                __builtin_prefetch(ahead + line * LINE);
        UNROLLED for (int half = 0; half < BLOCK / span; half++, scales += PANEL) {
            Ints dots[TILE][SLICES];
            UNROLLED for (int t = 0; t < tokens; t++)
                UNROLLED for (int s = 0; s < SLICES; s++)
                    dots[t][s] = wide ? (Ints){0} : (Ints)splat_word(&x[t * blocks].starts[half]);
            UNROLLED for (int i = 0; i < span / 4; i++) {
                int step = half * span / 4 + i;
                Words codes[SLICES];
                UNROLLED for (int s = 0; s < SLICES; s++)
                    codes[s] = codes_at(block, bits, step, s);
                UNROLLED for (int t = 0; t < tokens; t++) {
                    Words four = splat_word(x[t * blocks].codes + 4 * step);
                    UNROLLED for (int s = 0; s < SLICES; s++) {
                        if (wide)
                            dots[t][s] += signed_dot(codes[s], four);
                        else
                            dots[t][s] = (Ints)((Pairs)dots[t][s] + pair_products(codes[s], four));
                        IN_REGISTER(dots[t][s]);
                    }
                }
            }
            UNROLLED for (int t = 0; t < tokens; t++)
                UNROLLED for (int s = 0; s < SLICES; s++) {
                    Floats dot = to_floats(wide ? dots[t][s] : widen((Pairs)dots[t][s]));
                    Floats scale = load(scales + s * LANES) * x[t * blocks].scale;
                    totals[t][s] = multiply_add(dot, scale, totals[t][s]);
                }
            if (!offsets)
                continue;
            UNROLLED for (int t = 0; t < tokens; t++)
                UNROLLED for (int s = 0; s < SLICES; s++)
                    totals[t][s] = multiply_add(load(offsets + s * LANES),
                                                splat(x[t * blocks].sums[half]), totals[t][s]);
            offsets += PANEL;
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int s = 0; s < SLICES; s++)
            store(sums + t * PANEL + s * LANES, totals[t][s]);
}

/* Many tokens, over codes that are a byte each. Meanwhile the `next` panel comes into the cache. */
INLINE void integer_tiles(const Operands *w, const Block *x, float *sums, int tokens, bool wide,
                          int span, const uint8_t *next, int next_bytes) {
    int t = 0, share = next_bytes / greatest(tokens / TILE, 1);
    for (; t + TILE <= tokens; t += TILE, next += share) {
        for (int at = 0; at < share; at += LINE)
            __builtin_prefetch(next + at, 0, 2);
        integer_tile(w, x + t * w->blocks, sums + t * PANEL, TILE, 8, wide, span, false);
    }
    for (; t < tokens; t++)
        integer_tile(w, x + t * w->blocks, sums + t * PANEL, 1, 8, wide, span, false);
}

INLINE void unpack_codes(const uint8_t *block, int blocks, int bits, uint8_t *restrict bytes) {
    for (int b = 0; b < blocks; b++, block += bits * LINE)
        UNROLLED for (int i = 0; i < STEPS * SLICES; i++, bytes += VECTOR_BYTES)
            store(bytes, (Floats)codes_at(block, bits, i / SLICES, i % SLICES));
}

/* Each case hands its constants to a kernel that is compiled for them. */
#define EACH_NARROW_WIDTH(CASE) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)

static void integer_product(const Matrix *matrix, const uint8_t *panel, int first, int tokens,
                            float *sums, float *scratch) {
    int blocks = matrix->columns / BLOCK, bits = matrix->bits;
    bool halves = matrix->span < BLOCK;
    float *scales = scratch, *offsets = scales + 2 * blocks * PANEL;
    const Block *x = (const Block *)matrix->input + first * blocks;
    expand_scales(matrix, panel, matrix->group / matrix->span, scales, offsets);
    Operands w = {
        .codes = panel + matrix->codes_at,
        .scales = scales,
        .offsets = needs_offsets(matrix) ? offsets : NULL,
        .blocks = blocks,
        .lookahead = PREFETCH_BYTES,
        .advance = matrix->panel_bytes / blocks,
    };

    if (tokens == 1) { /* bound by memory: straight from the packed codes */
#define ONE_TOKEN(BITS)                                                                            \
    case BITS:                                                                                     \
        if (halves)                                                                                \
            integer_tile(&w, x, sums, 1, BITS, BITS == 8, BLOCK / 2, true);                        \
        else                                                                                       \
            integer_tile(&w, x, sums, 1, BITS, BITS == 8, BLOCK, true);                            \
        break;
        switch (bits) { EACH_NARROW_WIDTH(ONE_TOKEN) ONE_TOKEN(8) }
        return;
    }

    uint8_t *bytes = (uint8_t *)(offsets + 2 * blocks * PANEL);
#define UNPACK(BITS)                                                                               \
    case BITS:                                                                                     \
        unpack_codes(w.codes, blocks, BITS, bytes);                                                \
        w.codes = bytes;                                                                           \
        break;
    switch (bits) { EACH_NARROW_WIDTH(UNPACK) }
    const uint8_t *next = panel + matrix->panel_bytes;
    if (bits == 8 && halves)
        integer_tiles(&w, x, sums, tokens, true, BLOCK / 2, next, matrix->panel_bytes);
    else if (bits == 8)
        integer_tiles(&w, x, sums, tokens, true, BLOCK, next, matrix->panel_bytes);
    else if (halves)
        integer_tiles(&w, x, sums, tokens, false, BLOCK / 2, next, matrix->panel_bytes);
    else
        integer_tiles(&w, x, sums, tokens, false, BLOCK, next, matrix->panel_bytes);
}

INLINE void float_tile(const uint8_t *weights, FloatType type, int columns, const float *x,
                       float *restrict sums, int tokens) {
    Floats totals[TILE][SLICES] = {0};
    size_t stride = stride_of(columns);
    for (size_t column = 0; column < (size_t)columns; column++) {
        if (tokens == 1)
            __builtin_prefetch(weights + column * PANEL * float_bytes(type) + PREFETCH_BYTES);
        UNROLLED for (int s = 0; s < SLICES; s++) {
            Floats weight = load_as(type, weights, column * PANEL + s * LANES);
            UNROLLED for (int t = 0; t < tokens; t++)
                totals[t][s] = multiply_add(weight, splat(x[t * stride + column]), totals[t][s]);
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int s = 0; s < SLICES; s++)
            store(sums + t * PANEL + s * LANES, totals[t][s]);
}

INLINE void float_tiles(const uint8_t *weights, FloatType type, int columns, const float *x,
                        float *sums, int tokens) {
    int t = 0;
    for (; t + TILE <= tokens; t += TILE)
        float_tile(weights, type, columns, x + t * stride_of(columns), sums + t * PANEL, TILE);
    for (; t < tokens; t++)
        float_tile(weights, type, columns, x + t * stride_of(columns), sums + t * PANEL, 1);
}

/* Dense matrices, and by way of floats, every layout that has no integer kernel. */
static void float_product(const Matrix *matrix, const uint8_t *panel, int first, int tokens,
                          float *sums, float *scratch) {
    int columns = matrix->columns;
    const float *x = (const float *)matrix->input + first * stride_of(columns);
    FloatType type = matrix->float_type;
    if (matrix->bits) {
        expand_weights(matrix, panel, scratch, scratch + columns * PANEL);
        panel = (const uint8_t *)scratch;
        type = FLOAT32;
    }
    if (type == FLOAT16)
        float_tiles(panel, FLOAT16, columns, x, sums, tokens);
    else if (type == BFLOAT16)
        float_tiles(panel, BFLOAT16, columns, x, sums, tokens);
    else
        float_tiles(panel, FLOAT32, columns, x, sums, tokens);
}

/* Fills sums [token][row], bias included. */
static void panel_product(const Matrix *matrix, int panel, int first, int tokens, float *sums,
                          float *scratch) {
    (matrix->span ? integer_product : float_product)(matrix, panel_at(matrix, panel), first,
                                                     tokens, sums, scratch);
    for (int i = 0; matrix->bias && i < tokens * PANEL; i += LANES)
        store(sums + i, load(sums + i) + load(matrix->bias + panel * PANEL + i % PANEL));
}
