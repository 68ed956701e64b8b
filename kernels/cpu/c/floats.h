/* Products in floats: of dense matrices, and of every layout that has no integer kernel. */
#pragma once

#include "tiles.h"

/* A stream that has no panel repeats the last one's, so that the loops have one shape. */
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

INLINE void add_columns(Floats totals[][SLICES], const uint8_t *weights, FloatType type, int count,
                        const float *x, size_t stride, int tokens) {
    UNROLLED for (int column = 0; column < count; column++)
        UNROLLED for (int s = 0; s < SLICES; s++) {
            Floats weight = load_as(type, weights, (size_t)(column * PANEL + s * LANES));
            UNROLLED for (int t = 0; t < tokens; t++)
                totals[t][s] = multiply_add(weight, splat(x[t * stride + column]), totals[t][s]);
        }
}

INLINE void float_tile(const uint8_t *weights, FloatType type, int columns, const float *x,
                       float *restrict sums, int tokens, Ahead *ahead) {
    enum { RUN = SLICES == 1 ? 8 : 2 }; /* enough to outweigh the loop's own work */
    Floats totals[TILE][SLICES] = {0};
    const size_t stride = stride_of(columns), bytes = (size_t)(PANEL * float_bytes(type));
    for (int b = 0; b < columns / BLOCK; b++) {
        fetch(ahead);
        ROLLED for (int i = 0; i < BLOCK; i += RUN, x += RUN, weights += RUN * bytes)
            add_columns(totals, weights, type, RUN, x, stride, tokens);
    }
    ROLLED for (int i = 0; i < columns % BLOCK; i++, x++, weights += bytes)
        add_columns(totals, weights, type, 1, x, stride, tokens);
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int s = 0; s < SLICES; s++)
            store(sums + t * PANEL + s * LANES, totals[t][s]);
}

INLINE void float_tiles(const uint8_t *weights, FloatType type, int columns, const float *x,
                        float *sums, int tokens, Ahead ahead) {
    size_t stride = stride_of(columns);
    for (int count; tokens; tokens -= count, x += count * stride, sums += count * PANEL) {
        count = next_tile(tokens, &ahead);
        UNROLLED for (int size = 1; size <= TILE; size++)
            if (size == count)
                float_tile(weights, type, columns, x, sums, size, &ahead);
    }
}

static void tiled_product(const Matrix *matrix, const uint8_t *panel, const float *x, int tokens,
                          float *sums, float *scratch) {
    Ahead ahead = panels_after(matrix, panel, 1, parts(tokens, TILE));
    FloatType type = matrix->float_type;
    if (matrix->bits) {
        expand_weights(matrix, panel, scratch, scratch + matrix->columns * PANEL);
        panel = (const uint8_t *)scratch, type = FLOAT32;
    }
    UNROLLED for (FloatType each = FLOAT16; each <= FLOAT32; each++)
        if (each == type)
            float_tiles(panel, each, matrix->columns, x, sums, tokens, ahead);
}

static void float_product(const Matrix *matrix, Panels panels, int first, int tokens, float *sums,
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
        for (int p = 0; p < panels.count; p++, sums += tokens * PANEL) {
            const uint8_t *panel = panel_at(matrix, panels.first + p * panels.step);
            tiled_product(matrix, panel, x, tokens, sums, scratch);
        }
    }
}
