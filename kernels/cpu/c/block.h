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

/* As add_dot takes them. */
INLINE Words dot_codes(const uint8_t *block, Form form, int step, int slice) {
    Words codes = codes_at(block, form.bits, step, slice);
    return form.wide && !HAS_SIGNED_DOT ? codes ^ 0x80808080 : codes;
}

/* `totals` has a row for each token, of the vectors of one panel after another.
 *
 * Up to 6 bits, a span's products may be summed in 16 bits and widened once. The sum may wrap on
 * the way, but Block.starts centers the codes, so its end fits: 16 * 16 * 127 at 5 bits, and at
 * 6 bits, whose span is half as long, 8 * 32 * 127. */
INLINE void add_block(Floats *totals, const Operands *w, int panels, int b, const Block *x,
                      int tokens, Form form) {
    const int vectors = panels * SLICES;
    UNROLLED for (int half = 0; half < BLOCK / form.span; half++) {
        Ints dots[TILE][TILE_VECTORS];
        UNROLLED for (int t = 0; t < tokens; t++) {
            Ints start = (Ints)splat_word(&x[t * w->blocks + b].starts[half]);
            UNROLLED for (int v = 0; v < vectors; v++)
                dots[t][v] = form.wide && HAS_SIGNED_DOT ? (Ints){0} : start;
        }
        UNROLLED for (int i = 0; i < form.span / 4; i++) {
            int step = half * form.span / 4 + i;
            Words codes[TILE_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) {
                const uint8_t *block = w[v / SLICES].codes + b * w->block_step;
                codes[v] = dot_codes(block, form, step, v % SLICES);
            }
            UNROLLED for (int t = 0; t < tokens; t++) {
                Words four = splat_word(x[t * w->blocks + b].codes + 4 * step);
                UNROLLED for (int v = 0; v < vectors; v++) {
                    dots[t][v] = add_dot(dots[t][v], codes[v], four, form.wide);
                    IN_REGISTER(dots[t][v]);
                }
            }
        }
        int at = (b * (BLOCK / form.span) + half) * PANEL;
        UNROLLED for (int t = 0; t < tokens; t++)
            UNROLLED for (int v = 0; v < vectors; v++) {
                Floats dot = to_floats(whole_dot(dots[t][v], form.wide));
                Floats scale = load(w[v / SLICES].scales + at + v % SLICES * LANES);
                Floats *total = totals + t * vectors + v;
                *total = multiply_add(dot, scale * x[t * w->blocks + b].scale, *total);
            }
        if (!w->offsets)
            continue;
        UNROLLED for (int t = 0; t < tokens; t++)
            UNROLLED for (int v = 0; v < vectors; v++) {
                Floats offset = load(w[v / SLICES].offsets + at + v % SLICES * LANES);
                Floats *total = totals + t * vectors + v;
                *total = multiply_add(offset, splat(x[t * w->blocks + b].sums[half]), *total);
            }
    }
}
