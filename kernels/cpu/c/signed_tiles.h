/* Multiplies many tokens by signed 8-bit codes with AVX2, whose byte product needs one unsigned
 * operand. signed_dot moves each code's sign to the activation, with an instruction that competes
 * with the products for their unit. Here an XOR, which any unit runs, inverts the activation
 * instead. That gives -x - 1, so a sum starts from the magnitudes of its negative codes. */
#pragma once

#include "block.h"

#define HAS_SIGNED_TILES (VECTOR_BYTES == 32)

enum { SPLIT_BLOCKS = 12 }; /* the blocks that are split together, and stay in the nearest cache */

#if HAS_SIGNED_TILES

typedef int8_t SignedBytes __attribute__((vector_size(VECTOR_BYTES)));

typedef struct {
    Words magnitudes[STEPS][SLICES], signs[STEPS][SLICES]; /* a negative code's sign is 0xFF */
    Ints starts[SLICES];
} SplitBlock;

INLINE void split_block(const uint8_t *codes, SplitBlock *restrict block) {
    UNROLLED for (int s = 0; s < SLICES; s++) {
        Pairs negatives = {0};
        UNROLLED for (int step = 0; step < STEPS; step++) {
            const Words four = codes_at(codes, 8, step, s);
            block->magnitudes[step][s] = (Words)X86(abs_epi8)((Native)four);
            block->signs[step][s] = (Words)((SignedBytes)four < 0);
            negatives -= pair_products(block->magnitudes[step][s], block->signs[step][s]);
        }
        block->starts[s] = widen(negatives);
    }
}

/* Does what add_block does, and rounds alike. */
INLINE void add_split_block(Floats *totals, const SplitBlock *block, const Operands *w, int b,
                            const Block *x, int tokens) {
    Ints dots[MOST_TILE][SLICES];
    UNROLLED for (int step = 0; step < STEPS; step++) {
        Words magnitudes[SLICES], signs[SLICES];
        UNROLLED for (int s = 0; s < SLICES; s++) {
            Words magnitude = block->magnitudes[step][s], sign = block->signs[step][s];
            IN_REGISTER(magnitude);
            IN_REGISTER(sign);
            magnitudes[s] = magnitude, signs[s] = sign;
        }
        UNROLLED for (int t = 0; t < tokens; t++) {
            const Words four = splat_word(x[t * w->blocks + b].codes + 4 * step);
            UNROLLED for (int s = 0; s < SLICES; s++) {
                /* A pair's sum is at least 2 * 128 * -128, which just fits 16 bits. */
                const Ints dot = widen(pair_products(magnitudes[s], four ^ signs[s]));
                dots[t][s] = (step ? dots[t][s] : block->starts[s]) + dot;
                IN_REGISTER(dots[t][s]);
            }
        }
    }
    UNROLLED for (int i = 0; i < tokens * SLICES; i++) {
        const int t = i / SLICES, s = i % SLICES;
        const Floats scale = load(w->scales + b * PANEL + s * LANES) * x[t * w->blocks + b].scale;
        totals[i] = multiply_add(to_floats(dots[t][s]), scale, totals[i]);
    }
    if (!w->offsets)
        return;
    UNROLLED for (int i = 0; i < tokens * SLICES; i++) {
        const Floats offset = load(w->offsets + b * PANEL + i % SLICES * LANES);
        totals[i] = multiply_add(offset, splat(x[i / SLICES * w->blocks + b].sums[0]), totals[i]);
    }
}

INLINE void signed_tile(const SplitBlock *split, const Operands *w, BlockRange blocks,
                        const Block *x, float *sums, int tokens, Prefetch *prefetch) {
    Floats totals[MOST_TILE * SLICES] = {0};
    if (blocks.first)
        load_tile(sums, 0, totals, tokens);
    for (int b = 0; b < blocks.count; b++) {
        prefetch_some(prefetch);
        add_split_block(totals, split + b, w, b, x, tokens);
    }
    store_tile(sums, 0, totals, tokens);
}

/* Does what integer_tiles does, for up to SPLIT_BLOCKS of one panel. */
NOINLINE void signed_tiles(const Operands *panel, BlockRange blocks, const Block *x, float *sums,
                           int tokens, Prefetch *next) {
    const Operands w = *panel; /* copies that the stores cannot alias */
    Prefetch prefetch = *next;
    SplitBlock split[SPLIT_BLOCKS];
    for (int b = 0; b < blocks.count; b++)
        split_block(w.codes + b * w.block_step, split + b);
    for (int count; tokens; tokens -= count, x += count * w.blocks, sums += count * PANEL) {
        count = next_tile(tokens, MOST_TILE, &prefetch);
        UNROLLED for (int size = MOST_TILE / 2; size <= MOST_TILE; size++)
            if (size == count)
                signed_tile(split, &w, blocks, x, sums, size, &prefetch);
    }
    next->at = prefetch.at;
}

#endif
