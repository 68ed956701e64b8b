/* A panel times some tokens. Whatever the shape of the tile, each sum goes through the same
 * operations in the same order, so a token's result never depends on the batch around it. */
#pragma once

#include "floats.h"
#include "integers.h"

/* A Product, bias included. */
static void product(const Batch *batch, const Matrix *matrix, Panels panels, int first, int tokens,
                    float *sums, float *scratch) {
    if (!matrix->span)
        float_product(matrix, panels, first, tokens, sums, scratch);
    else if (batch->amx_product && tokens >= AMX_TOKENS)
        batch->amx_product(matrix, panels, first, tokens, sums, scratch);
    else
        integer_product(matrix, panels, first, tokens, sums, scratch);
    for (int p = 0; matrix->bias && p < panels.count; p++, sums += tokens * PANEL) {
        const float *bias = matrix->bias + (panels.first + p * panels.step) * PANEL;
        for (int i = 0; i < tokens * PANEL; i += LANES)
            store(sums + i, load(sums + i) + load(bias + i % PANEL));
    }
}
