/* Integer products. For many tokens, a panel is unpacked once, and then multiplied in tiles. */
#pragma once

#include "streams.h"

INLINE void integer_tile(Operands w, const Block *x, float *sums, int tokens, Form form,
                         Ahead *ahead) {
    Floats totals[TILE][SLICES] = {0};
    for (int b = 0; b < w.blocks; b++) {
        fetch(ahead);
        add_block(totals, &w, b, x, tokens, form);
    }
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int s = 0; s < SLICES; s++)
            store(sums + t * PANEL + s * LANES, totals[t][s]);
}

/* Many tokens, over codes that are a byte each. */
INLINE void integer_tiles(Operands w, const Block *x, float *sums, int tokens, Form form,
                          Ahead ahead) {
    for (int count; tokens; tokens -= count, x += count * w.blocks, sums += count * PANEL) {
        count = next_tile(tokens, &ahead);
        UNROLLED for (int size = parts(TILE, 2); size <= TILE; size++)
            if (size == count)
                integer_tile(w, x, sums, size, form, &ahead);
    }
}

INLINE void unpack_codes(const Matrix *matrix, const uint8_t *panel, int bits,
                         uint8_t *restrict bytes, Ahead *ahead) {
    for (int b = 0; b < matrix->columns / BLOCK; b++) {
        fetch(ahead);
        const uint8_t *block = panel + block_at(matrix, b);
        UNROLLED for (int i = 0; i < STEPS * SLICES; i++, bytes += VECTOR_BYTES)
            store(bytes, (Floats)codes_at(block, bits, i / SLICES, i % SLICES));
    }
}

static void many_tokens(const Matrix *matrix, Operands w, const Block *x, int tokens, float *sums,
                        uint8_t *unpacked) {
    const uint8_t *panel = w.codes - matrix->codes_at;
    Ahead ahead = panel_after(matrix, panel, parts(tokens, TILE) + (matrix->bits < 8));
#define UNPACK(BITS)                                                                               \
    case BITS:                                                                                     \
        unpack_codes(matrix, panel, BITS, unpacked, &ahead);                                       \
        w.codes = unpacked, w.block_step = STEPS * LINE;                                           \
        break;
    switch (matrix->bits) { EACH_NARROW_WIDTH(UNPACK) }
    bool wide = matrix->bits == 8, halves = matrix->span < BLOCK;
    if (wide && halves)
        integer_tiles(w, x, sums, tokens, (Form){8, HALF_BLOCK, true}, ahead);
    else if (wide)
        integer_tiles(w, x, sums, tokens, (Form){8, BLOCK, true}, ahead);
    else if (halves)
        integer_tiles(w, x, sums, tokens, (Form){8, HALF_BLOCK, false}, ahead);
    else
        integer_tiles(w, x, sums, tokens, (Form){8, BLOCK, false}, ahead);
}

static void integer_product(const Matrix *matrix, Panels panels, int first, int tokens, float *sums,
                            float *scratch) {
    int blocks = matrix->columns / BLOCK, factors = matrix->columns / matrix->span * PANEL;
    Tokens x = {(const Block *)matrix->input + first * blocks, tokens, blocks};
    if (tokens <= FEW_TOKENS && in_one_pass(matrix, panels, x, sums))
        return;
    Operands w[STREAMS] = {0};
    for (int p = 0; p < panels.count; p++) {
        const uint8_t *panel = panel_at(matrix, panels.first + p * panels.step);
        float *scales = scratch, *offsets = needs_offsets(matrix) ? scales + factors : NULL;
        expand_scales(matrix, panel, matrix->group / matrix->span, scales, offsets);
        w[p] = (Operands){panel + matrix->codes_at, scales, offsets, blocks, matrix->block_step};
        scratch += offsets ? 2 * factors : factors;
    }
    if (tokens <= FEW_TOKENS)
        few_tokens(matrix, w, panels.count, x, sums);
    else
        many_tokens(matrix, w[0], x.first, tokens, sums, (uint8_t *)scratch);
}
