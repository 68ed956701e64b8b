/* Computes integer matmuls for a few tokens, as in decoding. Several panels are read at once, each
 * as a stream, and every block is multiplied as soon as it is read. */
#pragma once

#include "block.h"

enum { SUPERGROUP = 256 }; /* the super-block size of the K-quants */

/* Says when a block's codes are unpacked: wherever the compiler chooses, once for all the tokens,
 * or anew for each tile of tokens, whose sums then fill the registers. */
typedef enum { ANY_TIME, ONCE, PER_TILE } Unpacking;

typedef struct {
    const Block *first;
    int count, blocks;
    int joint;          /* the streams that are multiplied together: 1 or JOINT_STREAMS */
    Upcoming *upcoming; /* may be NULL */
    Unpacking unpacking;
} Tokens;

/* Holds the sums by set of joint streams, then by token, and then by stream. */
typedef Floats Totals[STREAMS * FEW_TOKENS][SLICES];

INLINE void clear_totals(Totals totals, Tokens x) {
    memset(totals, 0, STREAMS * x.count * sizeof *totals);
}

INLINE void store_totals(Totals totals, Tokens x, float *sums) {
    for (int p = 0; p < STREAMS; p += x.joint)
        for (int t = 0; t < x.count; t++)
            UNROLLED for (int j = 0; j < x.joint; j++)
                memcpy(sums + ((p + j) * x.count + t) * PANEL,
                       totals[p * x.count + t * x.joint + j], sizeof *totals);
}

/* Returns a single token as constants, for which a kernel is up to 10% faster. */
INLINE Tokens one_token(Tokens x) { return (Tokens){x.first, 1, x.blocks, 1, NULL, ANY_TIME}; }

INLINE Tokens from_block(Tokens x, int b) {
    x.first += b;
    return x;
}

/* Returns the stream to read as the `j`th of a joint set. If there are too few, the last is
 * repeated and its extra sums go unused. */
INLINE int joint_stream(int first, int j, int count) {
    return j ? least(first + j, count - 1) : first;
}

/* Multiplies one stream's block by two or more tokens, and unpacks it anew for each tile. */
INLINE void add_in_tiles(Floats *totals, const Operands *w, int b, Tokens x, CodeFormat format) {
    Operands own = *w;
    own.blocks = x.blocks; /* how far apart the tokens lie */
    for (int left = x.count, count; left; left -= count) {
        count = tile_size(left, MOST_TILE);
        __asm__ volatile("" ::: "memory"); /* or the compiler would unpack once, onto the stack */
        UNROLLED for (int size = 2; size <= MOST_TILE; size++)
            if (size == count)
                add_block(totals, &own, 1, b, x.first, size, format);
        x.first += count * x.blocks, totals += count * SLICES;
    }
}

/* Multiplies one block's codes by each token. The compiler usually hoists one stream's unpacking
 * out of the loop by itself, but never that of several. */
INLINE void add_codes(Totals totals, int stream, const Operands *w, int b, Tokens x,
                      CodeFormat format) {
    Words codes[JOINT_STREAMS][STEPS * SLICES];
    Operands unpacked[JOINT_STREAMS];
    if (x.joint > 1 || x.unpacking == ONCE) {
        UNROLLED for (int j = 0; j < x.joint; j++) {
            const uint8_t *block = w[j].codes + b * w->block_step;
            UNROLLED for (int i = 0; i < STEPS * SLICES; i++) {
                Words step = dot_codes(block, format, i / SLICES, i % SLICES);
                IN_REGISTER(step);
                codes[j][i] = step;
            }
            unpacked[j] = (Operands){(uint8_t *)codes[j], w[j].scales, w[j].offsets, w->blocks, 0};
        }
        w = unpacked, format.bits = 8, format.wide &= HAS_SIGNED_DOT;
    }
    ROLLED for (int t = 0; t < x.count; t++)
        add_block(totals[stream * x.count + t * x.joint], w, x.joint, b, x.first + t * x.blocks, 1,
                  format);
}

/* Multiplies one block of each joint stream by each token, through the `table` unless that is NULL.
 * With a table, the format has the most bits that codes can have. The table's own widths are tested
 * for each block, since a kernel for every pair of them would take long to compile. */
INLINE void add_to_each(Totals totals, int stream, const Operands *w, int b, Tokens x,
                        CodeFormat format, const Table *table) {
    for (int j = 0; x.upcoming && j < x.joint; j++)
        prefetch_upcoming(x.upcoming);
    if (!table) {
        if (x.unpacking == PER_TILE)
            add_in_tiles(totals[stream * x.count], w, b, x, format);
        else
            add_codes(totals, stream, w, b, x, format);
        return;
    }
    _Alignas(VECTOR_BYTES) uint8_t bytes[JOINT_STREAMS][STEPS * LINE];
    Operands entries[JOINT_STREAMS];
    UNROLLED for (int j = 0; j < x.joint; j++) {
        look_up_block(*table, w[j].codes + b * w->block_step, bytes[j]);
        entries[j] = (Operands){bytes[j], w[j].scales, w[j].offsets, w->blocks, 0};
    }
#define ADD_ENTRIES(BITS, SPAN) add_codes(totals, stream, entries, b, x, byte_format(BITS, SPAN))
    WITH_BYTE_FORMAT(table->value_bits, format.span, ADD_ENTRIES);
}

INLINE void prefetch_block(const uint8_t *block, CodeFormat format) {
    UNROLLED for (int line = 0; line < format.bits; line++)
        __builtin_prefetch(block + line * LINE + PREFETCH_BYTES);
}

/* Multiplies directly from the packed codes of several panels. Each stream's prefetch runs on into
 * the next panel. Fetching that panel's scales earlier is slower: it disturbs the hardware
 * prefetcher. */
INLINE void integer_streams(const Operands *w, int count, Tokens x, float *sums,
                            CodeFormat format, const Table *table) {
    const int bits = table ? table->bits : format.bits;
    x.joint = JOINT_STREAMS, x.unpacking = SLICES == 2 && !table && bits < 8 ? ONCE : ANY_TIME;
    Totals totals;
    clear_totals(totals, x);
    for (int b = 0; b < w->blocks; b++)
        for (int p = 0; p < count; p += x.joint) {
            Operands joint[JOINT_STREAMS];
            UNROLLED for (int j = 0; j < x.joint; j++) {
                joint[j] = w[joint_stream(p, j, count)];
                prefetch_block(joint[j].codes + b * bits * LINE, format);
            }
            add_to_each(totals, p, joint, b, x, format, table);
        }
    store_totals(totals, x, sums);
}

INLINE int plane_bytes(FloatType type) { return PANEL * (type == EXPONENT ? 1 : 2); }

/* Decodes the scales and the offsets that come just before a group's codes. */
INLINE void decode_header(const uint8_t *header, FloatType type, OffsetKind kind, Floats shift,
                          float *scales, float *offsets) {
    UNROLLED for (int i = 0; i < PANEL; i += LANES) {
        Floats scale = type == EXPONENT ? load_powers(header + i) : load_f16(header + 2 * i);
        Floats offset = {0};
        store(scales + i, scale);
        if (kind == ZEROS)
            offset = -scale * load_i8(header + plane_bytes(type) + i);
        else if (kind == LIKE_SCALES)
            offset = load_f16(header + plane_bytes(type) + 2 * i);
        store(offsets + i, multiply_add(scale, shift, offset));
    }
}

/* Multiplies panels in which each group of `blocks` follows its own scales, so that each stream is
 * read strictly in order. */
INLINE void inline_streams(const Matrix *matrix, Panels panels, Tokens x, float *sums,
                           int most_bits, FloatType type, OffsetKind kind, int blocks,
                           const Table *table) {
    const CodeFormat format = packed_format(most_bits, BLOCK);
    const int bits = table ? table->bits : most_bits;
    Totals totals;
    clear_totals(totals, x);
    Floats shift = splat((float)(center_of(matrix) - matrix->zero));
    const int plane = plane_bytes(type);
    const int header = plane + (kind == ZEROS ? PANEL : kind == LIKE_SCALES ? plane : 0);
    const int group_bytes = header + blocks * bits * LINE;
    const uint8_t *first = panel_at(matrix, panels.first);
    const ptrdiff_t apart = (ptrdiff_t)panels.step * matrix->panel_bytes;
    for (int g = matrix->columns / BLOCK / blocks; g; g--, x.first += blocks, first += group_bytes)
        for (int p = 0; p < panels.count; p += x.joint) {
            const uint8_t *groups[JOINT_STREAMS];
            float scales[JOINT_STREAMS][PANEL], offsets[JOINT_STREAMS][PANEL];
            UNROLLED for (int j = 0; j < x.joint; j++) {
                groups[j] = first + joint_stream(p, j, panels.count) * apart;
                __builtin_prefetch(groups[j] + PREFETCH_BYTES);
                decode_header(groups[j], type, kind, shift, scales[j], offsets[j]);
            }
            for (int b = 0; b < blocks; b++) {
                Operands w[JOINT_STREAMS];
                UNROLLED for (int j = 0; j < x.joint; j++) {
                    prefetch_block(groups[j] + (b * bits + 1) * LINE, format);
                    const uint8_t *codes = groups[j] + header + b * bits * LINE;
                    w[j] = (Operands){codes, scales[j], kind ? offsets[j] : NULL, 1, 0};
                }
                add_to_each(totals, p, w, 0, from_block(x, b), format, table);
            }
        }
    store_totals(totals, x, sums);
}

/* Multiplies panels of GGML's K-quants and IQ4_XS, decoding each scale when it is needed. A panel's
 * scales come before all its codes, so the prefetch advances evenly over the panel's bytes, and
 * runs ahead of the codes by the size of the scales. */
INLINE void two_level_streams(const Matrix *matrix, Panels panels, Tokens x, float *sums,
                              CodeFormat format, bool has_offsets, const Table *table) {
    enum { BLOCKS = SUPERGROUP / BLOCK };
    const Matrix m = *matrix; /* a copy that the stores cannot alias */
    const int spans = BLOCK / format.span, lines = format.bits + 1;
    const int pace = m.panel_bytes / (m.columns / BLOCK);
    const ptrdiff_t apart = (ptrdiff_t)panels.step * m.panel_bytes;
    const uint8_t *first = panel_at(matrix, panels.first);
    Totals totals;
    clear_totals(totals, x);
    Floats shift = splat((float)(center_of(matrix) - m.zero));
    for (int super = 0; super < m.columns / SUPERGROUP; super++) {
        Floats supers[STREAMS][SLICES][2];
        for (int p = 0; p < panels.count; p++)
            UNROLLED for (int s = 0; s < SLICES; s++) {
                const uint8_t *at = first + p * apart + 2 * (super * PANEL + s * LANES);
                supers[p][s][0] = load_f16(at + m.super_scales_at);
                supers[p][s][1] = load_f16(at + m.super_offsets_at);
            }
        for (int b = super * BLOCKS; b < (super + 1) * BLOCKS; b++)
            for (int p = 0; p < panels.count; p += x.joint) {
                float scales[JOINT_STREAMS][2 * PANEL], offsets[JOINT_STREAMS][2 * PANEL];
                Operands w[JOINT_STREAMS];
                UNROLLED for (int j = 0; j < x.joint; j++) {
                    const int stream = joint_stream(p, j, panels.count);
                    const uint8_t *panel = first + stream * apart, *codes = panel + m.codes_at;
                    UNROLLED for (int line = 0; line < lines; line++)
                        __builtin_prefetch(codes + b * pace + line * LINE + PREFETCH_BYTES);
                    UNROLLED for (int i = 0; i < spans * PANEL; i += LANES) {
                        const uint8_t *own = panel + b * spans * PANEL + i;
                        const Floats *by = supers[stream][i % PANEL / LANES];
                        Floats scale = load_i8(own) * by[0];
                        store(scales[j] + i, scale);
                        if (has_offsets)
                            store(offsets[j] + i,
                                  multiply_add(scale, shift, load_i8(own + m.offsets_at) * by[1]));
                    }
                    codes += b * format.bits * LINE;
                    w[j] = (Operands){codes, scales[j], has_offsets ? offsets[j] : NULL, 1, 0};
                }
                add_to_each(totals, p, w, 0, from_block(x, b), format, table);
            }
    }
    store_totals(totals, x, sums);
}

static void few_tokens(const Matrix *matrix, const Operands *w, int count, Tokens x, float *sums) {
#define STREAM(BITS)                                                                               \
    case BITS:                                                                                     \
        if (matrix->span < BLOCK)                                                                  \
            integer_streams(w, count, x, sums, packed_format(BITS, HALF_BLOCK), NULL);             \
        else                                                                                       \
            integer_streams(w, count, x, sums, packed_format(BITS, BLOCK), NULL);                  \
        break;
    const Table table = table_of(matrix);
    if (table.entries)
        integer_streams(w, count, x, sums, packed_format(4, matrix->span), &table);
    else
        switch (matrix->bits) { EACH_NARROW_WIDTH(STREAM) STREAM(8) }
}

/* Defines a common layout's kernel. With AVX2 it gets functions of its own, since gcc allocates 16
 * registers badly in one large function. */
#define DEFINE_STREAMS(NAME, UNPACKING, KERNEL, ...)                                               \
    NOINLINE void NAME##_one(const Matrix *matrix, Panels panels, Tokens x, float *sums) {         \
        KERNEL(matrix, panels, one_token(x), sums, __VA_ARGS__);                                   \
    }                                                                                              \
    NOINLINE void NAME##_several(const Matrix *matrix, Panels panels, Tokens x, float *sums) {     \
        x.joint = JOINT_STREAMS, x.unpacking = UNPACKING;                                          \
        KERNEL(matrix, panels, x, sums, __VA_ARGS__);                                              \
    }                                                                                              \
    INLINE void NAME(const Matrix *matrix, Panels panels, Tokens x, float *sums) {                 \
        if (SLICES != 2)                                                                           \
            KERNEL(matrix, panels, x, sums, __VA_ARGS__);                                          \
        else if (x.count == 1)                                                                     \
            NAME##_one(matrix, panels, x, sums);                                                   \
        else                                                                                       \
            NAME##_several(matrix, panels, x, sums);                                               \
    }

/* Only plain codes of 4 and 8 bits cost less to unpack for each tile than the tiles save. */
DEFINE_STREAMS(q4_0_streams, PER_TILE, inline_streams, 4, FLOAT16, NO_OFFSETS, 1, NULL)
DEFINE_STREAMS(q8_0_streams, PER_TILE, inline_streams, 8, FLOAT16, NO_OFFSETS, 1, NULL)
DEFINE_STREAMS(gptq_streams, PER_TILE, inline_streams, 4, FLOAT16, NO_OFFSETS,
               matrix->group / BLOCK, NULL)
DEFINE_STREAMS(awq_streams, PER_TILE, inline_streams, 4, FLOAT16, ZEROS, matrix->group / BLOCK,
               NULL)
DEFINE_STREAMS(q5_0_streams, ONCE, inline_streams, 5, FLOAT16, NO_OFFSETS, matrix->group / BLOCK,
               NULL)
DEFINE_STREAMS(q2k_streams, ONCE, two_level_streams, packed_format(2, HALF_BLOCK), true, NULL)
DEFINE_STREAMS(q3k_streams, ONCE, two_level_streams, packed_format(3, HALF_BLOCK), false, NULL)
DEFINE_STREAMS(q4k_streams, PER_TILE, two_level_streams, packed_format(4, BLOCK), true, NULL)
DEFINE_STREAMS(q5k_streams, ONCE, two_level_streams, packed_format(5, BLOCK), true, NULL)
DEFINE_STREAMS(q6k_streams, ONCE, two_level_streams, packed_format(6, HALF_BLOCK), false, NULL)

#define DEFINE_TABLE_STREAMS(NAME, BITS, VALUE_BITS)                                               \
    DEFINE_STREAMS(NAME, ANY_TIME, inline_streams, 4, FLOAT16, NO_OFFSETS, 1,                      \
                   &(Table){table_of(matrix).entries, BITS, VALUE_BITS})
DEFINE_TABLE_STREAMS(iq2_nl_streams, 2, 5)
DEFINE_TABLE_STREAMS(iq3_nl_streams, 3, 5)
DEFINE_TABLE_STREAMS(iq4_nl_streams, 4, 8)

/* Runs the kernel for one of the layouts that packing.py gives inline scales. */
INLINE void few_tokens_inline(const Matrix *matrix, Panels panels, Tokens x, float *sums) {
    const int blocks = matrix->group / BLOCK, bits = matrix->bits;
    const Table table = table_of(matrix);
    /* With AVX2, a table's kernel is quicker if its widths are constants. */
    const bool may_be_nl = SLICES == 2 && table.entries && blocks == 1;
#define WITH_OFFSETS(BITS)                                                                         \
    case BITS:                                                                                     \
        inline_streams(matrix, panels, x, sums, BITS, FLOAT16, LIKE_SCALES, 1, NULL);              \
        break;
    if (matrix->float_type == EXPONENT)
        inline_streams(matrix, panels, x, sums, 4, EXPONENT, NO_OFFSETS, 1,
                       &(Table){table.entries, 4, 5});
    else if (may_be_nl && bits == 2 && table.value_bits == 5)
        iq2_nl_streams(matrix, panels, x, sums);
    else if (may_be_nl && bits == 3 && table.value_bits == 5)
        iq3_nl_streams(matrix, panels, x, sums);
    else if (may_be_nl && bits == 4 && table.value_bits == 8)
        iq4_nl_streams(matrix, panels, x, sums);
    else if (table.entries)
        inline_streams(matrix, panels, x, sums, 4, FLOAT16, NO_OFFSETS, blocks, &table);
    else if (matrix->offset_kind == ZEROS)
        awq_streams(matrix, panels, x, sums);
    else if (matrix->offset_kind)
        switch (bits) { WITH_OFFSETS(4) WITH_OFFSETS(5) WITH_OFFSETS(8) }
    else if (bits == 4 && blocks == 1)
        q4_0_streams(matrix, panels, x, sums);
    else if (bits == 4)
        gptq_streams(matrix, panels, x, sums);
    else if (bits == 5)
        q5_0_streams(matrix, panels, x, sums);
    else if (bits == 6)
        inline_streams(matrix, panels, x, sums, 6, FLOAT16, NO_OFFSETS, blocks, NULL);
    else
        q8_0_streams(matrix, panels, x, sums);
}

/* Multiplies the matrix if it is a K-quant or IQ4_XS, and returns whether it is. */
INLINE bool few_tokens_two_level(const Matrix *matrix, Panels panels, Tokens x, float *sums) {
    if (matrix->supergroup != SUPERGROUP || matrix->float_type != FLOAT16)
        return false;
    if (matrix->table) {
        if (matrix->bits != 4 || matrix->value_bits != 8 || matrix->group != BLOCK ||
            matrix->offset_kind)
            return false;
        const Table table = {table_of(matrix).entries, 4, 8};
        two_level_streams(matrix, panels, x, sums, packed_format(4, BLOCK), false, &table);
        return true;
    }
#define TWO_LEVEL(BITS, SPAN, KIND, KERNEL)                                                        \
    if (matrix->bits == BITS && matrix->group == SPAN && matrix->offset_kind == KIND &&            \
        needs_offsets(matrix) == (KIND == LIKE_SCALES)) {                                          \
        KERNEL(matrix, panels, x, sums);                                                           \
        return true;                                                                               \
    }
    TWO_LEVEL(2, 16, LIKE_SCALES, q2k_streams)
    TWO_LEVEL(3, 16, NO_OFFSETS, q3k_streams)
    TWO_LEVEL(4, 32, LIKE_SCALES, q4k_streams)
    TWO_LEVEL(5, 32, LIKE_SCALES, q5k_streams)
    TWO_LEVEL(6, 16, NO_OFFSETS, q6k_streams)
    return false;
}

/* Multiplies the matrix if a kernel can read its scales along with its codes, and returns whether
 * one can. */
static bool in_one_pass(const Matrix *matrix, Panels panels, Tokens x, float *sums) {
    x.joint = JOINT_STREAMS, x.unpacking = ANY_TIME; /* constants, to specialize by */
    if (!matrix->is_inline)
        return x.count == 1 ? few_tokens_two_level(matrix, panels, one_token(x), sums)
                            : few_tokens_two_level(matrix, panels, x, sums);
    if (x.count == 1)
        few_tokens_inline(matrix, panels, one_token(x), sums);
    else
        few_tokens_inline(matrix, panels, x, sums);
    return true;
}
