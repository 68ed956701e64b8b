/* Multiplies a block of integer weight codes by activations that are quantized to int8. */
#pragma once

#include "tiles.h"

/* Expands to a case for each code width below 8 bits, so that a kernel is compiled for each. */
#define EACH_NARROW_WIDTH(CASE) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)

typedef struct {
    const uint8_t *codes;
    const float *scales, *offsets; /* for each span; offsets may be NULL */
    int blocks, block_step;
} Operands;

/* Holds the constants that a kernel is specialized for. `wide` codes are signed bytes, and `run` is
 * from run_of. */
typedef struct {
    int bits, span, run;
    bool wide;
} CodeFormat;

INLINE CodeFormat packed_format(int bits, int span) {
    return (CodeFormat){bits, span, run_of(bits, span), bits == 8};
}

INLINE bool unpacks_signed(int value_bits) { return value_bits == 8 && HAS_SIGNED_DOT; }

/* Returns the format of integers of `value_bits` once they are unpacked, with a byte for each. */
INLINE CodeFormat byte_format(int value_bits, int span) {
    return (CodeFormat){8, span, run_of(value_bits, span), unpacks_signed(value_bits)};
}

/* Runs CALL(value_bits, span) with constants that give the same byte_format as the arguments. */
#define WITH_BYTE_FORMAT(value_bits, span, CALL)                                                   \
    do {                                                                                           \
        if (unpacks_signed(value_bits) && span < BLOCK)                                            \
            CALL(8, HALF_BLOCK);                                                                   \
        else if (unpacks_signed(value_bits))                                                       \
            CALL(8, BLOCK);                                                                        \
        else if (span < BLOCK)                                                                     \
            CALL(5, HALF_BLOCK);                                                                   \
        else if (run_of(value_bits, BLOCK) < BLOCK)                                                \
            CALL(6, BLOCK);                                                                        \
        else                                                                                       \
            CALL(5, BLOCK);                                                                        \
    } while (false)

/* Holds a table of integers in their byte_format. `entries` is NULL if a matrix has no table. */
typedef struct {
    const uint8_t *entries;
    int bits, value_bits;
} Table;

INLINE Table table_of(const Matrix *m) {
    const uint8_t *entries = unpacks_signed(m->value_bits) ? m->signed_table : m->unsigned_table;
    return (Table){entries, m->bits, m->value_bits};
}

INLINE void look_up_codes(const uint8_t *entries, const uint8_t *block, int bits,
                          uint8_t *restrict bytes) {
    EACH_LOOK_UP for (int s = 0; s < SLICES; s++)
        UNROLLED for (int step = 0; step < STEPS; step++)
            store(bytes + step * LINE + s * VECTOR_BYTES,
                  (Floats)look_up_bytes(entries, codes_at(block, bits, step, s)));
}

/* Writes the table's entry for each of a block's codes. */
INLINE_LOOK_UPS void look_up_block(Table table, const uint8_t *block, uint8_t *restrict bytes) {
    if (table.bits == 2)
        look_up_codes(table.entries, block, 2, bytes);
    else if (table.bits == 3)
        look_up_codes(table.entries, block, 3, bytes);
    else
        look_up_codes(table.entries, block, 4, bytes);
}

/* Loads one step's codes in the representation that add_dot takes. */
INLINE Words dot_codes(const uint8_t *block, CodeFormat format, int step, int slice) {
    Words codes = codes_at(block, format.bits, step, slice);
    return format.wide && !HAS_SIGNED_DOT ? codes ^ 0x80808080 : codes;
}

/* Computes the dot products of a run of columns. `wholes` gets the sum of its span's runs so far.
 *
 * Up to 6 bits, a run's products may be summed in 16 bits and widened once. The sum may wrap on the
 * way, but Block.starts centers the codes, so the final sum fits: it is at most 16 * 16 * 127 at 5
 * bits, and 8 * 32 * 127 at 6 bits, whose run is half as long. */
INLINE void add_run(Ints wholes[MOST_TILE][MOST_VECTORS], const Operands *w, int vectors, int b,
                    int run, const Block *x, int tokens, CodeFormat format) {
    Ints dots[MOST_TILE][MOST_VECTORS];
    UNROLLED for (int t = 0; t < tokens; t++) {
        Ints start = (Ints)splat_word(&x[t * w->blocks + b].starts[run]);
        UNROLLED for (int v = 0; v < vectors; v++)
            dots[t][v] = format.wide && HAS_SIGNED_DOT ? (Ints){0} : start;
    }
    UNROLLED for (int i = 0; i < format.run / 4; i++) {
        int step = run * format.run / 4 + i;
        Words codes[MOST_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) {
            const uint8_t *block = w[v / SLICES].codes + b * w->block_step;
            codes[v] = dot_codes(block, format, step, v % SLICES);
        }
        UNROLLED for (int t = 0; t < tokens; t++) {
            Words four = splat_word(x[t * w->blocks + b].codes + 4 * step);
            UNROLLED for (int v = 0; v < vectors; v++) {
                dots[t][v] = add_dot(dots[t][v], codes[v], four, format.wide);
                IN_REGISTER(dots[t][v]);
            }
        }
    }
    const bool is_first = run * format.run % format.span == 0;
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < vectors; v++)
            wholes[t][v] = (is_first ? (Ints){0} : wholes[t][v]) +
                           whole_dot(dots[t][v], format.wide);
}

/* Adds one block's dot products to `totals`, which is [token][panel][vector]. */
INLINE void add_block(Floats *totals, const Operands *w, int panels, int b, const Block *x,
                      int tokens, CodeFormat format) {
    const int vectors = panels * SLICES;
    UNROLLED for (int half = 0; half < BLOCK / format.span; half++) {
        Ints dots[MOST_TILE][MOST_VECTORS];
        UNROLLED for (int i = 0; i < format.span / format.run; i++)
            add_run(dots, w, vectors, b, half + i, x, tokens, format);
        int at = (b * (BLOCK / format.span) + half) * PANEL;
        UNROLLED for (int t = 0; t < tokens; t++)
            UNROLLED for (int v = 0; v < vectors; v++) {
                Floats dot = to_floats(dots[t][v]);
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
