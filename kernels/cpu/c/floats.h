/* Computes matmuls in floats, for dense matrices and for layouts with no integer kernel. */
#pragma once

#include "tiles.h"

/* Finds each stream's panel. A stream with none repeats the last, so that the loops keep one
 * shape. */
INLINE void find_streams(const Matrix *matrix, Panels panels, const uint8_t *starts[STREAMS]) {
    UNROLLED for (int p = 0; p < STREAMS; p++)
        starts[p] = panel_at(matrix, panels.first + least(p, panels.count - 1) * panels.step);
}

INLINE void dense_streams(const Matrix *matrix, Panels panels, const float *x, float *sums,
                          FloatType type) {
    const uint8_t *starts[STREAMS];
    find_streams(matrix, panels, starts);
    Floats totals[STREAMS][SLICES] = {0};
    for (size_t column = 0; column < (size_t)matrix->columns; column++)
        UNROLLED for (int p = 0; p < STREAMS; p++) {
            const uint8_t *items = starts[p] + column * PANEL * (size_t)float_bytes(type);
            __builtin_prefetch(items + 2 * PREFETCH_BYTES);
            UNROLLED for (int s = 0; s < SLICES; s++) {
                Floats weight = load_as(type, items, (size_t)(s * LANES));
                totals[p][s] = multiply_add(weight, splat(x[column]), totals[p][s]);
            }
        }
    memcpy(sums, totals, sizeof totals);
}

INLINE void table_streams(const Matrix *matrix, Panels panels, const float *x, float *sums,
                          float *scales, int bits) {
    const uint8_t *starts[STREAMS];
    find_streams(matrix, panels, starts);
    const int halves = matrix->columns / HALF_BLOCK;
    for (int p = 0; p < STREAMS; p++)
        expand_scales(matrix, starts[p], matrix->group / HALF_BLOCK, scales + p * halves * PANEL,
                      NULL);
    const float *table = matrix->table;
    Floats totals[STREAMS][SLICES] = {0};
    for (int b = 0, at = matrix->codes_at; b < halves / 2; b++, at += bits * LINE)
        ROLLED for (int step = 0; step < STEPS; step++, x += 4)
            UNROLLED for (int p = 0; p < STREAMS; p++) {
                __builtin_prefetch(starts[p] + at + step * bits / STEPS * LINE + PREFETCH_BYTES);
                const float *own = scales + (p * halves + 2 * b + step / 4) * PANEL;
                UNROLLED for (int s = 0; s < SLICES; s++) {
                    Floats four[4];
                    look_up_step(table, starts[p] + at, bits, step, s, load(own + s * LANES), four);
                    UNROLLED for (int i = 0; i < 4; i++)
                        totals[p][s] = multiply_add(four[i], splat(x[i]), totals[p][s]);
                }
            }
    memcpy(sums, totals, sizeof totals);
}

/* Holds a tile's panels as floats of one type. */
typedef struct {
    const uint8_t *weights[TILE_PANELS];
    Prefetch prefetch[TILE_PANELS];
    int columns;
} FloatPanels;

INLINE void add_columns(Floats *totals, const FloatPanels *w, FloatType type, size_t first,
                        int count, const float *x, int tokens) {
    const size_t stride = stride_of(w->columns);
    UNROLLED for (int i = 0; i < count; i++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            size_t column = first + (size_t)i, at = column * PANEL + (size_t)(v % SLICES * LANES);
            Floats weight = load_as(type, w->weights[v / SLICES], at);
            UNROLLED for (int t = 0; t < tokens; t++) {
                Floats *total = totals + t * TILE_VECTORS + v;
                *total = multiply_add(weight, splat(x[t * stride + column]), *total);
            }
        }
}

INLINE void float_tile(FloatPanels *w, FloatType type, const float *x, float *restrict sums,
                       int apart, int tokens) {
    enum { RUN = SLICES == 1 ? 4 : 2 }; /* enough to outweigh the loop's own work */
    Floats totals[TILE * TILE_VECTORS] = {0};
    size_t column = 0;
    for (int b = 0; b < w->columns / BLOCK; b++) {
        UNROLLED for (int p = 0; p < TILE_PANELS; p++)
            prefetch_some(&w->prefetch[p]);
        ROLLED for (int i = 0; i < BLOCK; i += RUN, column += RUN)
            add_columns(totals, w, type, column, RUN, x, tokens);
    }
    ROLLED for (; column < (size_t)w->columns; column++)
        add_columns(totals, w, type, column, 1, x, tokens);
    store_tile(sums, apart, totals, tokens);
}

INLINE void float_tiles(FloatPanels w, FloatType type, const float *x, float *sums, int tokens) {
    const size_t stride = stride_of(w.columns);
    const int apart = tokens * PANEL;
    for (int count; tokens; tokens -= count, x += count * stride, sums += count * PANEL) {
        UNROLLED for (int p = 0; p < TILE_PANELS; p++)
            count = next_tile(tokens, TILE, &w.prefetch[p]);
        UNROLLED for (int size = 1; size <= TILE; size++)
            if (size == count)
                float_tile(&w, type, x, sums, apart, size);
    }
}

/* Multiplies the first TILE_PANELS panels. If there are fewer, the last is repeated and its extra
 * sums go unused. */
static void tiled_matmul(const Matrix *matrix, Panels panels, const float *x, int tokens,
                         float *sums, float *scratch) {
    FloatPanels w = {.columns = matrix->columns};
    const int items = matrix->columns * PANEL;
    /* the tile's other panels, which need no prefetch */
    const int neighbours = panels.step == 1 ? TILE_PANELS - 1 : 0;
    /* With AVX-512, widening 16-bit floats in every tile would cost a tenth of the speed. */
    bool widens = SLICES == 1 && matrix->float_type != FLOAT32 && tokens > 24;
    bool expands = matrix->bits || widens;
    for (int p = 0; p < TILE_PANELS; p++) {
        if (p && p >= panels.count) {
            w.weights[p] = w.weights[p - 1];
            continue;
        }
        int panel = panels.first + p * panels.step, passes = ceil_div(tokens, TILE);
        w.weights[p] = panel_at(matrix, panel);
        w.prefetch[p] = panels_after(matrix, panel_at(matrix, panel + neighbours), 1, passes);
        if (expands) {
            expand_weights(matrix, w.weights[p], scratch + p * items, scratch + (p + 1) * items);
            w.weights[p] = (const uint8_t *)(scratch + p * items);
        }
    }
    UNROLLED for (FloatType each = FLOAT16; each <= FLOAT32; each++)
        if (each == (expands ? FLOAT32 : (FloatType)matrix->float_type))
            float_tiles(w, each, x, sums, tokens);
}

static void float_matmul(const Matrix *matrix, Panels panels, int first, int tokens, float *sums,
                         float *scratch) {
    const float *x = (const float *)matrix->input + first * stride_of(matrix->columns);
    if (tokens == 1 && has_table_of_16(matrix)) {
        table_streams(matrix, panels, x, sums, scratch, 4);
    } else if (tokens == 1 && is_plain_fp8(matrix)) {
        table_streams(matrix, panels, x, sums, scratch, 8);
    } else if (tokens == 1 && !matrix->bits) {
        UNROLLED for (FloatType each = FLOAT16; each <= FLOAT32; each++)
            if (each == (FloatType)matrix->float_type)
                dense_streams(matrix, panels, x, sums, each);
    } else {
        for (int p = 0; p < panels.count; p += TILE_PANELS) {
            Panels rest = {panels.first + p * panels.step, panels.step, panels.count - p};
            tiled_matmul(matrix, rest, x, tokens, sums + p * tokens * PANEL, scratch);
        }
    }
}
