/* Computes integer matmuls. For many tokens, each panel is unpacked once, some blocks at a time,
 * and multiplied in tiles. */
#pragma once

#include "signed_tiles.h"
#include "streams.h"

enum {
    UNPACKED_BYTES = 16 * 1024 / TILE_PANELS, /* of each panel */
    UNPACKED_BLOCKS = UNPACKED_BYTES / (STEPS * LINE),
};

/* Adds some blocks' products to `sums`, which start from zero at a row's first block. */
INLINE void integer_tile(const Operands *w, BlockRange blocks, const Block *x, float *sums,
                         int apart, int tokens, CodeFormat format, Prefetch *prefetch) {
    Floats totals[TILE * TILE_VECTORS] = {0};
    if (blocks.first)
        load_tile(sums, apart, totals, tokens);
    for (int b = 0; b < blocks.count; b++) {
        prefetch_some(prefetch);
        add_block(totals, w, TILE_PANELS, b, x, tokens, format);
    }
    store_tile(sums, apart, totals, tokens);
}

/* Multiplies many tokens by codes that take one byte each. `panels` and `x` start at the first of
 * the `blocks`. */
INLINE void integer_tiles(const Operands *panels, BlockRange blocks, const Block *x, float *sums,
                          int tokens, CodeFormat format, Prefetch *next) {
    const int apart = tokens * PANEL;
    Prefetch prefetch = *next;
    Operands w[TILE_PANELS]; /* a copy, of which the compiler knows more */
    UNROLLED for (int p = 0; p < TILE_PANELS; p++) {
        w[p] = panels[p];
        if (!format.wide)
            w[p].block_step = STEPS * LINE, w[p].codes = w->codes + p * UNPACKED_BYTES;
    }
    for (int count; tokens; tokens -= count, x += count * w->blocks, sums += count * PANEL) {
        count = next_tile(tokens, TILE, &prefetch);
        UNROLLED for (int size = ceil_div(TILE, 2); size <= TILE; size++)
            if (size == count)
                integer_tile(w, blocks, x, sums, apart, size, format, &prefetch);
    }
    next->at = prefetch.at;
}

/* Each format has a function of its own. In one large function, gcc allocates registers badly. */
#define DEFINE_TILES(BITS, SPAN)                                                                   \
    NOINLINE void tiles_##BITS##_##SPAN(const Operands *w, BlockRange blocks, const Block *x,      \
                                        float *sums, int tokens, Prefetch *prefetch) {             \
        integer_tiles(w, blocks, x, sums, tokens, byte_format(BITS, SPAN), prefetch);              \
    }
DEFINE_TILES(5, HALF_BLOCK)
DEFINE_TILES(5, BLOCK)
DEFINE_TILES(6, BLOCK)
DEFINE_TILES(8, HALF_BLOCK)
DEFINE_TILES(8, BLOCK)

INLINE void unpack_codes(const Matrix *matrix, const uint8_t *panel, BlockRange blocks, int bits,
                         uint8_t *restrict bytes) {
    for (int b = blocks.first; b < blocks.first + blocks.count; b++) {
        const uint8_t *block = panel + block_at(matrix, b);
        CodeFormat format = packed_format(bits, BLOCK);
        UNROLLED for (int i = 0; i < STEPS * SLICES; i++, bytes += VECTOR_BYTES)
            store(bytes, (Floats)dot_codes(block, format, i / SLICES, i % SLICES));
    }
}

/* Writes a byte for each code in some of a panel's blocks. */
static void unpack_blocks(const Matrix *matrix, const uint8_t *panel, BlockRange blocks,
                          uint8_t *restrict bytes) {
#define UNPACK(BITS)                                                                               \
    case BITS:                                                                                     \
        unpack_codes(matrix, panel, blocks, BITS, bytes);                                          \
        break;
    const Table table = table_of(matrix);
    if (!table.entries)
        switch (matrix->bits) { EACH_NARROW_WIDTH(UNPACK) UNPACK(8) }
    else
        for (int b = 0; b < blocks.count; b++, bytes += STEPS * LINE)
            look_up_block(table, panel + block_at(matrix, blocks.first + b), bytes);
}

/* Unpacks and multiplies a tile of panels. If there are too few, the last is repeated and its extra
 * sums go unused. */
static void many_tokens(const Matrix *matrix, const Operands *packed, int count, Tokens x,
                        float *sums) {
    _Alignas(LINE) uint8_t unpacked[TILE_PANELS * UNPACKED_BYTES];
    const bool splits = HAS_SIGNED_TILES && matrix->value_bits == 8 && matrix->span == BLOCK;
    Prefetch prefetch = panels_after(matrix, packed->codes - matrix->codes_at, TILE_PANELS,
                                     ceil_div(x.count, splits ? MOST_TILE : TILE));
    const int most = splits ? SPLIT_BLOCKS : UNPACKED_BLOCKS;
    const int size = ceil_div(x.blocks, ceil_div(x.blocks, most));
    for (int first = 0; first < x.blocks; first += size) {
        const BlockRange blocks = {first, least(size, x.blocks - first)};
        const int factors = first * BLOCK / matrix->span * PANEL;
        Operands w[TILE_PANELS];
        UNROLLED for (int p = 0; p < TILE_PANELS; p++) {
            w[p] = packed[least(p, count - 1)];
            w[p].scales += factors;
            if (w[p].offsets)
                w[p].offsets += factors;
            if (unpacks_signed(matrix->bits)) {
                w[p].codes += first * w[p].block_step;
                continue;
            }
            uint8_t *bytes = unpacked + p * UNPACKED_BYTES;
            unpack_blocks(matrix, w[p].codes - matrix->codes_at, blocks, bytes);
            w[p].codes = bytes, w[p].block_step = STEPS * LINE;
        }
#define TILES(BITS, SPAN)                                                                          \
    tiles_##BITS##_##SPAN(w, blocks, x.first + first, sums, x.count, &prefetch)
#if HAS_SIGNED_TILES
        if (splits)
            signed_tiles(w, blocks, x.first + first, sums, x.count, &prefetch);
        else
#endif
            WITH_BYTE_FORMAT(matrix->value_bits, matrix->span, TILES);
    }
}

static void integer_matmul(const Matrix *matrix, Panels panels, int first, int tokens, float *sums,
                           float *scratch, Upcoming *upcoming) {
    int blocks = matrix->columns / BLOCK, factors = matrix->columns / matrix->span * PANEL;
    const Block *input = (const Block *)matrix->input + first * blocks;
    Tokens x = {input, tokens, blocks, 1, upcoming, ANY_TIME};
    /* A tile's panels, which experts may get, would leave a third of the joint streams unused. */
    const bool are_few = tokens <= (panels.count < JOINT_STREAMS ? 2 * TILE : FEW_TOKENS);
    if (are_few && in_one_pass(matrix, panels, x, sums))
        return;
    Operands w[STREAMS] = {0};
    for (int p = 0; p < panels.count; p++) {
        const uint8_t *panel = panel_at(matrix, panels.first + p * panels.step);
        float *scales = scratch, *offsets = needs_offsets(matrix) ? scales + factors : NULL;
        expand_scales(matrix, panel, matrix->group / matrix->span, scales, offsets);
        w[p] = (Operands){panel + matrix->codes_at, scales, offsets, blocks, matrix->block_step};
        scratch += offsets ? 2 * factors : factors;
    }
    if (are_few)
        few_tokens(matrix, w, panels.count, x, sums);
    else
        many_tokens(matrix, w, panels.count, x, sums);
}
