/* Multiplies an encoder's q8_0 matrices, which are small and always meet many tokens. Beside
 * integers.h, it saves in three ways:
 *
 * - A block's sum is scaled by the activations' scale first, and then by the weights'. With VNNI
 *   that takes two instructions and not three, since the sum needs no conversion to float.
 * - The columns go in chunks whose codes stay in the nearest cache.
 * - A tile's results are finished and stored while the next tile is multiplied. */
#pragma once

#include "block.h"

enum {
    /* With a dot product instruction, the loads set the pace, and this tile needs the fewest. */
    ENCODER_TILE = SUMS_IN_PAIRS ? TILE : 3,
    ENCODER_VECTORS = SUMS_IN_PAIRS ? TILE_VECTORS : 4,
    ENCODER_PANELS = ENCODER_VECTORS / SLICES,
    ENCODER_TOKEN_GROUP = 2 * TOKEN_GROUP,
    CHUNK_BLOCKS = 12,
};

typedef struct {
    Words codes[STEPS][ENCODER_VECTORS];
    Floats scales[ENCODER_VECTORS];
} TileBlock;

/* Says where results go, and what is done to them after the bias. `other` is laid out as `out`. */
typedef struct {
    float *out;
    size_t token_step, panel_step;
    OpKind activation;  /* or 0 */
    const float *other; /* may be NULL */
    bool multiplies;    /* whether `other` is a factor, and not a term */
} Destination;

typedef struct {
    TileBlock blocks[CHUNK_BLOCKS];
    Destination to;
    ptrdiff_t panel_bytes;
    int count, stride; /* the blocks in the chunk, and in a token's row */
    bool is_first, is_last;
} Chunk;

INLINE void unpack_chunk(const Matrix *matrix, const uint8_t *const *panels, int first,
                         Chunk *restrict chunk) {
    const int step = matrix->block_step, codes_at = matrix->codes_at;
    for (int b = 0; b < chunk->count; b++)
        UNROLLED for (int v = 0; v < ENCODER_VECTORS; v++) {
            const uint8_t *block = panels[v / SLICES] + (first + b) * step;
            chunk->blocks[b].scales[v] = load_as(FLOAT16, block, v % SLICES * LANES);
            UNROLLED for (int i = 0; i < STEPS; i++)
                chunk->blocks[b].codes[i][v] =
                    dot_codes(block + codes_at, packed_format(8, BLOCK), i, v % SLICES);
        }
}

/* Adds one block's products to `totals`. Tokens lie `blocks` apart in `x`. */
INLINE void add_tile_block(Floats totals[ENCODER_TILE][ENCODER_VECTORS], const TileBlock *w,
                           const Block *x, ptrdiff_t blocks, int tokens) {
    Ints dots[ENCODER_TILE][ENCODER_VECTORS];
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < ENCODER_VECTORS; v++)
            dots[t][v] = HAS_SIGNED_DOT ? (Ints){0} : (Ints)splat_word(x[t * blocks].starts);
    UNROLLED for (int step = 0; step < STEPS; step++) {
        Words codes[ENCODER_VECTORS];
        UNROLLED for (int v = 0; v < ENCODER_VECTORS; v++) {
            codes[v] = w->codes[step][v];
            IN_REGISTER(codes[v]);
        }
        UNROLLED for (int t = 0; t < tokens; t++) {
            Words four = splat_word(x[t * blocks].codes + 4 * step);
            UNROLLED for (int v = 0; v < ENCODER_VECTORS; v++) {
                dots[t][v] = add_dot(dots[t][v], codes[v], four, true);
                IN_REGISTER(dots[t][v]);
            }
        }
    }
    Floats scaled[ENCODER_TILE][ENCODER_VECTORS];
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < ENCODER_VECTORS; v++) {
            /* Both are the sum times the scale, rounded once; see write_blocks. */
            Floats scale = splat(x[t * blocks].scale), shift = splat(x[t * blocks].sums[0]);
            scaled[t][v] = HAS_SIGNED_DOT ? to_floats(dots[t][v]) * scale
                                          : multiply_add((Floats)dots[t][v], scale, shift);
            IN_REGISTER(scaled[t][v]);
        }
    UNROLLED for (int v = 0; v < ENCODER_VECTORS; v++) {
        Floats scale = w->scales[v];
        IN_REGISTER(scale);
        UNROLLED for (int t = 0; t < tokens; t++)
            totals[t][v] = multiply_add(scaled[t][v], scale, totals[t][v]);
    }
}

INLINE size_t destination_at(const Destination *to, int token, int vector) {
    return token * to->token_step + vector / SLICES * to->panel_step + vector % SLICES * LANES;
}

INLINE void prefetch_destination(const Destination *to, int token) {
    UNROLLED for (int v = 0; v < ENCODER_VECTORS; v += SLICES) {
        __builtin_prefetch(to->out + destination_at(to, token, v), 1);
        if (to->other)
            __builtin_prefetch(to->other + destination_at(to, token, v));
    }
}

/* Adds a chunk's products to the `sums` of the tokens from `first` on. */
INLINE void encoder_tile(const Chunk *chunk, const Block *x, int first, int tokens,
                         Floats sums[][ENCODER_VECTORS], Prefetch *next) {
    const ptrdiff_t blocks = chunk->stride;
    Floats totals[ENCODER_TILE][ENCODER_VECTORS] = {0};
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < ENCODER_VECTORS; v++)
            if (!chunk->is_first)
                totals[t][v] = sums[t][v];
    x += first * blocks;
    const TileBlock *w = chunk->blocks, *end = w + chunk->count;
    /* The prefetches are spread over the tile, since many at once would stall it. */
    ROLLED for (int t = 0; t < tokens; t++) {
        if (chunk->is_last)
            prefetch_destination(&chunk->to, first + tokens + t);
        const TileBlock *stop = w + least(ceil_div(CHUNK_BLOCKS, tokens), (int)(end - w));
        ROLLED for (; w < stop; w++) {
            /* Each of the next panels is a stream, since a core reads several faster than one. */
            for (int line = 0; line < next->lines; line++, next->at += LINE)
                UNROLLED for (int p = 0; p < ENCODER_PANELS; p++)
                    __builtin_prefetch(next->at + p * chunk->panel_bytes, 0, 2);
            add_tile_block(totals, w, x++, blocks, tokens);
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < ENCODER_VECTORS; v++)
            sums[t][v] = totals[t][v];
}

/* Has a function of its own, since the tile needs nearly every register. */
NOINLINE void add_chunk(const Chunk *chunk, const Block *x, int first, int tokens,
                        Floats sums[][ENCODER_VECTORS], Prefetch *next) {
    Prefetch prefetch = *next;
    UNROLLED for (int size = 1; size <= ENCODER_TILE; size++)
        if (size == tokens)
            encoder_tile(chunk, x, first, size, sums, &prefetch);
    next->at = prefetch.at;
}

INLINE void finish_token(const Destination *to, int token, const Floats *sums, const Floats *bias) {
    UNROLLED for (int v = 0; v < ENCODER_VECTORS; v++) {
        const size_t at = destination_at(to, token, v);
        Floats result = sums[v] + bias[v];
        if (to->activation)
            result = activate(to->activation, result);
        if (to->other)
            result = to->multiplies ? load(to->other + at) * result : result + load(to->other + at);
        store(to->out + at, result);
    }
}

/* Multiplies the first ENCODER_PANELS panels by up to ENCODER_TOKEN_GROUP tokens. If there are
 * fewer panels, the last is repeated. */
static void encoder_matmul(const Matrix *matrix, Panels panels, int first, int tokens,
                           Destination to) {
    const int blocks = matrix->columns / BLOCK;
    const Block *x = (const Block *)matrix->input + first * blocks;
    const uint8_t *starts[ENCODER_PANELS];
    Chunk chunk;
    chunk.to = to, chunk.stride = blocks, chunk.panel_bytes = matrix->panel_bytes;
    Floats bias[ENCODER_VECTORS], partial[ENCODER_TOKEN_GROUP][ENCODER_VECTORS];
    UNROLLED for (int v = 0; v < ENCODER_VECTORS; v++) {
        const int panel = panels.first + least(v / SLICES, panels.count - 1) * panels.step;
        const int row = panel * PANEL + v % SLICES * LANES;
        starts[v / SLICES] = panel_at(matrix, panel);
        bias[v] = matrix->bias ? load(matrix->bias + row) : splat(-0.0f);
    }
    const int chunks = ceil_div(blocks, CHUNK_BLOCKS), size = ceil_div(blocks, chunks);
    const uint8_t *last = starts[0] + (ENCODER_PANELS - 1) * matrix->panel_bytes;
    Prefetch next = panels_after(matrix, last, 1, ceil_div(tokens, ENCODER_TILE));
    for (int b = 0; b < blocks; b += size) {
        chunk.count = least(size, blocks - b);
        chunk.is_first = !b, chunk.is_last = b + chunk.count == blocks;
        unpack_chunk(matrix, starts, b, &chunk);
        for (int t = 0; t < tokens; t += ENCODER_TILE) {
            const int count = least(ENCODER_TILE, tokens - t), own = chunks > 1 ? t : 0;
            if (next.at >= next.end)
                next.lines = 0;
            add_chunk(&chunk, x + b, t, count, partial + own, &next);
            for (int i = 0; chunk.is_last && i < count; i++)
                finish_token(&to, t + i, partial[own + i], bias);
        }
    }
}
