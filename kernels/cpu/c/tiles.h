/* Defines how a matmul is divided: into streams for a few tokens, and into tiles for many. */
#pragma once

#include "panel.h"

enum {
    /* A tile has as many tokens as the registers hold. */
    TILE = SLICES == 1 ? 6 : SLICES == 2 ? 3 : 2,
    /* With AVX2, it has one more where its totals stay in memory. With two more, gcc spills. */
    MOST_TILE = TILE + (SLICES == 2),
    /* A tile has this many panels. With one, loading the activations would be the bottleneck. */
    TILE_PANELS = SLICES == 1 ? 2 : 1,
    TILE_VECTORS = TILE_PANELS * SLICES,
    /* Up to FEW_TOKENS, a matmul reads STREAMS distant panels at once, which a core does faster
     * than one. JOINT_STREAMS of them are multiplied together, to share each loaded activation. */
#ifdef WITH_VNNI
    FEW_TOKENS = 16,
    STREAMS = 6,       /* a tenth quicker than 3 on Ice Lake */
    JOINT_STREAMS = 3, /* a block of each takes 24 of the 32 registers */
#else
    FEW_TOKENS = 12,
    STREAMS = 3,
    JOINT_STREAMS = 1,
#endif
    MOST_VECTORS = JOINT_STREAMS > TILE_PANELS ? JOINT_STREAMS * SLICES : TILE_VECTORS,
    PREFETCH_BYTES = 640,
    AMX_TOKENS = 24, /* with fewer, a second tile of 16 would be mostly wasted */
};

_Static_assert(FEW_TOKENS >= TILE, "integer tiles of under half the size are not compiled");
_Static_assert(FEW_TOKENS < AMX_TOKENS, "AMX takes the panels of a tile");
_Static_assert(STREAMS % JOINT_STREAMS == 0, "joint streams have no totals beyond the last stream");
_Static_assert(TILE_PANELS <= STREAMS, "tiles keep their operands where streams do");

/* Names the blocks that are unpacked together, so that their codes stay in the nearest cache. */
typedef struct {
    int first, count;
} BlockRange;

/* Tracks the prefetch of the next panels, which is spread over the blocks so that neither
 * arithmetic nor memory waits. */
typedef struct {
    const uint8_t *at, *end;
    int lines; /* for each block */
} Prefetch;

INLINE Prefetch panels_after(const Matrix *matrix, const uint8_t *panel, int count, int passes) {
    int bytes = count * matrix->panel_bytes, turns = passes * ceil_div(matrix->columns, BLOCK);
    return (Prefetch){panel + bytes, panel + 2 * bytes, ceil_div(bytes, turns * LINE)};
}

INLINE void prefetch_some(Prefetch *prefetch) {
    for (int line = 0; line < prefetch->lines; line++, prefetch->at += LINE)
        __builtin_prefetch(prefetch->at, 0, 2);
}

/* Lists other memory that will soon be read. A matmul of several tokens leaves bandwidth to spare,
 * so it prefetches these pieces, spread evenly over its `turns`. */
enum { PIECE_BYTES = 5 * LINE, MOST_PIECES = 512 };

typedef struct {
    int count, done, turns, credit;
    const uint8_t *pieces[MOST_PIECES];
} Upcoming;

INLINE void add_upcoming(Upcoming *upcoming, const uint8_t *start, size_t bytes) {
    for (size_t at = 0; at < bytes && upcoming->count < MOST_PIECES; at += PIECE_BYTES)
        upcoming->pieces[upcoming->count++] = start + at;
}

INLINE void prefetch_upcoming(Upcoming *upcoming) {
    upcoming->credit += upcoming->count;
    if (upcoming->credit < upcoming->turns || upcoming->done == upcoming->count)
        return;
    upcoming->credit -= upcoming->turns;
    const uint8_t *piece = upcoming->pieces[upcoming->done++];
    UNROLLED for (int at = LINE - 1; at < PIECE_BYTES; at += LINE)
        __builtin_prefetch(piece + at, 0, 2);
}

/* Stores `totals`, which has a row for each token. Consecutive panels' sums are `apart` floats
 * apart. */
INLINE void store_tile(float *sums, int apart, const Floats *totals, int tokens) {
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            store(sums + v / SLICES * apart + t * PANEL + v % SLICES * LANES,
                  totals[t * TILE_VECTORS + v]);
}

/* Loads what store_tile has stored. */
INLINE void load_tile(const float *sums, int apart, Floats *totals, int tokens) {
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            totals[t * TILE_VECTORS + v] =
                load(sums + v / SLICES * apart + t * PANEL + v % SLICES * LANES);
}

/* Returns the next tile's number of tokens. The last two tiles share evenly, since a small tile
 * leaves the multipliers idle. */
INLINE int tile_size(int tokens, int most) {
    return tokens >= 2 * most ? most : tokens > most ? ceil_div(tokens, 2) : tokens;
}

/* Returns the next tile's number of tokens, and ends a prefetch that is complete. */
INLINE int next_tile(int tokens, int most, Prefetch *prefetch) {
    if (prefetch->at >= prefetch->end)
        prefetch->lines = 0;
    return tile_size(tokens, most);
}
