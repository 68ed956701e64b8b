/* A block of integer codes, times activations that are rounded to int8. */
#pragma once

#include "tiles.h"

/* Each case hands its constants to a kernel that is compiled for them. */
#define EACH_NARROW_WIDTH(CASE) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)

typedef struct {
    const uint8_t *codes;
    const float *scales, *offsets; /* for each span; offsets may be NULL */
    int blocks, block_step;
} Operands;

/* What a kernel is compiled for. `wide` codes are signed bytes. */
typedef struct {
    int bits, span;
    bool wide;
} Form;

/* Up to 6 bits, a span's products are summed in 16 bits and widened once. The sum may wrap on
 * the way, but Block.starts centers the codes, so its end fits: 16 * 16 * 127 at 5 bits, and at
 * 6 bits, whose span is half as long, 8 * 32 * 127. */
INLINE void add_block(Floats totals[][SLICES], const Operands *w, int b, const Block *x, int tokens,
                      Form form) {
    const uint8_t *block = w->codes + b * w->block_step;
    const bool in_pairs = SUMS_IN_PAIRS && !form.wide;
    UNROLLED for (int half = 0; half < BLOCK / form.span; half++) {
        Ints dots[TILE][SLICES];
        UNROLLED for (int t = 0; t < tokens; t++) {
            Pairs start = (Pairs)splat_word(&x[t * w->blocks + b].starts[half]);
            UNROLLED for (int s = 0; s < SLICES; s++)
                dots[t][s] = form.wide ? (Ints){0} : in_pairs ? (Ints)start : widen(start);
        }
        UNROLLED for (int i = 0; i < form.span / 4; i++) {
            int step = half * form.span / 4 + i;
            Words codes[SLICES];
            UNROLLED for (int s = 0; s < SLICES; s++)
                codes[s] = codes_at(block, form.bits, step, s);
            UNROLLED for (int t = 0; t < tokens; t++) {
                Words four = splat_word(x[t * w->blocks + b].codes + 4 * step);
                UNROLLED for (int s = 0; s < SLICES; s++) {
                    dots[t][s] = add_dot(dots[t][s], codes[s], four, form.wide);
                    IN_REGISTER(dots[t][s]);
                }
            }
        }
        int at = (b * (BLOCK / form.span) + half) * PANEL;
        UNROLLED for (int t = 0; t < tokens; t++)
            UNROLLED for (int s = 0; s < SLICES; s++) {
                Floats dot = to_floats(in_pairs ? widen((Pairs)dots[t][s]) : dots[t][s]);
                Floats scale = load(w->scales + at + s * LANES) * x[t * w->blocks + b].scale;
                totals[t][s] = multiply_add(dot, scale, totals[t][s]);
            }
        if (!w->offsets)
            continue;
        UNROLLED for (int t = 0; t < tokens; t++)
            UNROLLED for (int s = 0; s < SLICES; s++)
                totals[t][s] = multiply_add(load(w->offsets + at + s * LANES),
                                            splat(x[t * w->blocks + b].sums[half]), totals[t][s]);
    }
}
