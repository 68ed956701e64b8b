/* The shapes that a product is cut into: streams for a few tokens, and tiles for many. */
#pragma once

#include "panel.h"

enum {
    /* Tokens at a time: as many as the registers hold. */
    TILE = SLICES == 1 ? 6 : SLICES == 2 ? 3 : 2,
    /* Panels at a time. With one, loading the activations would set the pace. */
    TILE_PANELS = SLICES == 1 ? 2 : 1,
    TILE_VECTORS = TILE_PANELS * SLICES,
    /* So few tokens are bound by memory, and a core reads distant streams faster than one. */
    FEW_TOKENS = 12,
#ifdef WITH_VNNI
    STREAMS = 6, /* a tenth quicker than 3 on Ice Lake */
#else
    STREAMS = 3,
#endif
    PREFETCH_BYTES = 640,
    AMX_TOKENS = 24, /* with fewer, a second tile of 16 would be mostly wasted */
};

_Static_assert(FEW_TOKENS >= TILE, "integer tiles of under half the size are not compiled");
_Static_assert(TILE_PANELS <= STREAMS, "tiles keep their operands where streams do");

/* Brings the next panels into the cache, a little with each block, so that neither waits. */
typedef struct {
    const uint8_t *at, *end;
    int lines; /* for each block */
} Ahead;

INLINE Ahead panels_after(const Matrix *matrix, const uint8_t *panel, int count, int passes) {
    int bytes = count * matrix->panel_bytes, turns = passes * parts(matrix->columns, BLOCK);
    return (Ahead){panel + bytes, panel + 2 * bytes, parts(bytes, turns * LINE)};
}

INLINE void fetch(Ahead *ahead) {
    for (int line = 0; line < ahead->lines; line++, ahead->at += LINE)
        __builtin_prefetch(ahead->at, 0, 2);
}

/* `totals` has a row for each token. A panel's sums start `apart` after the one before's. */
INLINE void store_tile(float *sums, int apart, const Floats *totals, int tokens) {
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            store(sums + v / SLICES * apart + t * PANEL + v % SLICES * LANES,
                  totals[t * TILE_VECTORS + v]);
}

/* Returns a count of tokens. Tiles are even, since a small one leaves the multipliers waiting. */
INLINE int next_tile(int tokens, Ahead *ahead) {
    if (ahead->at >= ahead->end)
        ahead->lines = 0;
    return tokens >= 2 * TILE ? TILE : tokens > TILE ? parts(tokens, 2) : tokens;
}
