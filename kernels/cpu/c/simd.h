/* Holds everything that differs between instruction sets. The other files use the compiler's vector
 * operators, at the width that VECTOR_BYTES gives. */
#pragma once

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif
#define ROLLED _Pragma("GCC unroll 1")

/* Keeps a running sum in its register. Otherwise the compiler regroups the additions and spills. */
#if defined(__x86_64__) && !defined(THROUGH_SIMDE)
#define IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define IN_REGISTER(vector) (void)0
#endif

/* Keeps an array in memory, from which a lane is quicker to broadcast than from a register. */
#define IN_MEMORY(array) __asm__("" : "+m"(array))

enum {
    LANES = VECTOR_BYTES / 4,
    SLICES = PANEL / LANES, /* vectors in a line */
    LANE_BITS = LANES == 16 ? 4 : LANES == 8 ? 3 : 2,
};

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t Pairs __attribute__((vector_size(VECTOR_BYTES))); /* sums wrap around */

INLINE Floats load(const void *address) {
    Floats vector;
    memcpy(&vector, address, sizeof vector);
    return vector;
}

INLINE void store(void *address, Floats vector) { memcpy(address, &vector, sizeof vector); }
INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Floats to_floats(Ints vector) { return __builtin_convertvector(vector, Floats); }

INLINE Floats pick(Ints mask, Floats a, Floats b) {
    return (Floats)((mask & (Ints)a) | (~mask & (Ints)b));
}

/* Broadcasts four bytes to every lane. */
INLINE Words splat_word(const void *address) {
    uint32_t word;
    memcpy(&word, address, sizeof word);
    return word + (Words){0};
}

/* Each instruction set defines:
 *   multiply_add(a, b, c)  a * b + c
 *   larger(a, b)           the maximum, which is NaN if b is; and larger_ints
 *   alternate_lanes(a, b, first)   every other lane of a, and then of b
 *   load_f16, load_bf16, load_i8, store_f16
 *   narrow(codes)          four vectors of integers, as int8
 * and either add_dot, or these three to make it of:
 *   widen(pairs)           neighbours summed into 32 bits
 *   pair_products(u, s)    unsigned by signed bytes, neighbours summed into 16 bits
 *   signed_dot(w, x)       signed by signed bytes, each four summed; x is never -128
 */

#if VECTOR_BYTES > 16

#if VECTOR_BYTES == 64
#define X86(name) _mm512_##name
typedef __m512i Native;
typedef __m256i HalfNative;
#else
#define X86(name) _mm256_##name
typedef __m256i Native;
typedef __m128i HalfNative;
#endif

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)X86(max_epi32)((Native)a, (Native)b); }

#if VECTOR_BYTES == 64
INLINE Floats alternate_lanes(Floats a, Floats b, int first) {
    const Ints lanes = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return _mm512_permutex2var_ps(a, (Native)(lanes + first), b);
}
#else
INLINE Floats alternate_lanes(Floats a, Floats b, int first) {
    Floats mixed = first ? _mm256_shuffle_ps(a, b, 0xDD) : _mm256_shuffle_ps(a, b, 0x88);
    return (Floats)_mm256_permute4x64_epi64((Native)mixed, 0xD8); /* shuffles work per half */
}
#endif

INLINE HalfNative load_half(const void *address) {
    HalfNative vector;
    memcpy(&vector, address, sizeof vector);
    return vector;
}

INLINE Floats load_f16(const void *address) { return X86(cvtph_ps)(load_half(address)); }

INLINE Floats load_bf16(const void *address) {
    return (Floats)((Words)X86(cvtepu16_epi32)(load_half(address)) << 16);
}

INLINE Floats load_i8(const void *address) {
    __m128i bytes = LANES == 16 ? _mm_loadu_si128(address) : _mm_loadl_epi64(address);
    return to_floats((Ints)X86(cvtepi8_epi32)(bytes));
}

INLINE void store_f16(void *address, Floats vector) {
    HalfNative halves = X86(cvtps_ph)(vector, _MM_FROUND_TO_NEAREST_INT);
    memcpy(address, &halves, sizeof halves);
}

INLINE Words narrow(const Ints codes[4]) {
    Native bytes = X86(packs_epi16)(X86(packs_epi32)((Native)codes[0], (Native)codes[1]),
                                    X86(packs_epi32)((Native)codes[2], (Native)codes[3]));
    /* Packs work on each 128 bits by themselves. */
#if VECTOR_BYTES == 64
    const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return (Words)_mm512_permutexvar_epi32((Native)order, bytes);
#else
    return (Words)_mm256_permutevar8x32_epi32(bytes, (Native)(Ints){0, 4, 1, 5, 2, 6, 3, 7});
#endif
}

#ifdef WITH_VNNI

INLINE Ints add_dot(Ints sums, Words codes, Words x, bool wide) {
    (void)wide; /* 8-bit codes are unsigned too */
    return (Ints)X86(dpbusd_epi32)((Native)sums, (Native)codes, (Native)x);
}

#else

INLINE Pairs pair_products(Words u, Words s) {
    return (Pairs)X86(maddubs_epi16)((Native)u, (Native)s);
}

INLINE Ints widen(Pairs pairs) { return (Ints)X86(madd_epi16)((Native)pairs, X86(set1_epi16)(1)); }

INLINE Ints signed_dot(Words w, Words x) {
#if VECTOR_BYTES == 64
    __mmask64 negative = _mm512_movepi8_mask((Native)w);
    Native flipped = _mm512_mask_sub_epi8((Native)x, negative, _mm512_setzero_si512(), (Native)x);
#else
    Native flipped = _mm256_sign_epi8((Native)x, (Native)w);
#endif
    return widen(pair_products((Words)X86(abs_epi8)((Native)w), (Words)flipped));
}

#endif

#elif defined(WITH_NEON)

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE Floats larger(Floats a, Floats b) {
    return (Floats)vmaxq_f32((float32x4_t)a, (float32x4_t)b);
}

INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }

INLINE Floats alternate_lanes(Floats a, Floats b, int first) {
    return (Floats)(first ? vuzp2q_f32((float32x4_t)a, (float32x4_t)b)
                          : vuzp1q_f32((float32x4_t)a, (float32x4_t)b));
}

INLINE uint16x4_t load_u16(const void *address) { return (uint16x4_t)vld1_u8(address); }
INLINE Floats load_bf16(const void *address) { return (Floats)vshll_n_u16(load_u16(address), 16); }

INLINE Floats load_f16(const void *address) {
    return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(load_u16(address)));
}

INLINE Floats load_i8(const void *address) {
    int16x8_t items = vmovl_s8(vget_low_s8((int8x16_t)splat_word(address)));
    return to_floats((Ints)vmovl_s16(vget_low_s16(items)));
}

INLINE void store_f16(void *address, Floats vector) {
    vst1_u8(address, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)vector)));
}

INLINE Words narrow(const Ints codes[4]) {
    int16x8_t low = vuzp1q_s16((int16x8_t)codes[0], (int16x8_t)codes[1]);
    int16x8_t high = vuzp1q_s16((int16x8_t)codes[2], (int16x8_t)codes[3]);
    return (Words)vuzp1q_s8((int8x16_t)low, (int8x16_t)high);
}

/* Uses assembly, because compilers differ in how a single file can enable the instruction. */
#ifdef __ARM_FEATURE_DOTPROD
#define ALLOW_SDOT ""
#else
#define ALLOW_SDOT ".arch armv8.2-a+dotprod\n\t"
#endif

INLINE Ints add_dot(Ints sums, Words codes, Words x, bool wide) {
    (void)wide; /* narrower codes are signed bytes too */
    __asm__(ALLOW_SDOT "sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(x));
    return sums;
}

#else /* portable */

typedef int16_t SignedPairs __attribute__((vector_size(VECTOR_BYTES)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats larger(Floats a, Floats b) { return pick(a > b, a, b); }
INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)pick(a > b, (Floats)a, (Floats)b); }

INLINE Floats alternate_lanes(Floats a, Floats b, int first) {
    return (Floats){a[first], a[first + 2], b[first], b[first + 2]};
}

INLINE Words load_u16(const void *address) {
    uint16_t items[LANES];
    memcpy(items, address, sizeof items);
    return (Words){items[0], items[1], items[2], items[3]};
}

INLINE Floats load_f16(const void *address) {
    Words half = load_u16(address), magnitude = (half & 0x7FFF) << 13;
    /* Converts subnormal float16 values through integers, as subnormal arithmetic is slow. */
    Floats value = pick((Ints)magnitude < 0x400 << 13, to_floats((Ints)magnitude) * 0x1p-37f,
                        (Floats)(magnitude + ((127 - 15) << 23)));
    Words beyond = (Words)((Ints)magnitude >= 0x7C00 << 13) & 0x7F800000;
    return (Floats)((Words)value | beyond | (half & 0x8000) << 16);
}

INLINE Floats load_bf16(const void *address) { return (Floats)(load_u16(address) << 16); }

INLINE Floats load_i8(const void *address) {
    const int8_t *items = address;
    return to_floats((Ints){items[0], items[1], items[2], items[3]});
}

INLINE void store_f16(void *address, Floats vector) {
    Floats magnitude = (Floats)((Words)vector & 0x7FFFFFFF);
    /* Adding a power of two whose last place is float16's lets the hardware do the rounding. */
    Floats normal = pick(magnitude > 0x1p-14f, magnitude, splat(0x1p-14f));
    Words shifter = ((Words)normal & 0x7F800000) + (13 << 23);
    Words half = (((shifter >> 23) - (127 + 13 - 14)) << 10) +
                 ((Words)(magnitude + (Floats)shifter) - shifter);
    half = (Words)pick(magnitude < 65520.0f, (Floats)half, (Floats)(0x7C00 + (Words){0}));
    half |= (Words)vector >> 16 & 0x8000;
    uint16_t items[LANES] = {half[0], half[1], half[2], half[3]};
    memcpy(address, items, sizeof items);
}

INLINE Words narrow(const Ints codes[4]) {
    int8_t bytes[VECTOR_BYTES];
    for (int i = 0; i < VECTOR_BYTES; i++)
        bytes[i] = (int8_t)codes[i / LANES][i % LANES];
    return (Words)load(bytes);
}

INLINE Pairs even_bytes(Words v) { return (Pairs)((SignedPairs)((Pairs)v << 8) >> 8); }
INLINE Pairs odd_bytes(Words v) { return (Pairs)((SignedPairs)v >> 8); }

INLINE Pairs pair_products(Words u, Words s) {
    return ((Pairs)u & 0xFF) * even_bytes(s) + ((Pairs)u >> 8) * odd_bytes(s);
}

INLINE Ints widen(Pairs pairs) { return ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16); }

INLINE Ints signed_dot(Words w, Words x) {
    return widen(even_bytes(w) * even_bytes(x) + odd_bytes(w) * odd_bytes(x));
}

#endif

/* Without a four-way dot product instruction, codes that are not `wide` are summed in 16-bit pairs,
 * which are widened once at the end. */
#if defined(WITH_NEON) || defined(WITH_VNNI)
enum { SUMS_IN_PAIRS = false };

INLINE Ints whole_dot(Ints sums, bool wide) { return (void)wide, sums; }
#else
enum { SUMS_IN_PAIRS = true };

INLINE Ints whole_dot(Ints sums, bool wide) { return wide ? sums : widen((Pairs)sums); }

INLINE Ints add_dot(Ints sums, Words codes, Words x, bool wide) {
    return wide ? sums + signed_dot(codes, x) : (Ints)((Pairs)sums + pair_products(codes, x));
}
#endif

/* Says whether add_dot takes 8-bit codes as signed bytes, which is how they are stored. */
#ifdef WITH_VNNI
enum { HAS_SIGNED_DOT = false };
#else
enum { HAS_SIGNED_DOT = true };
#endif

INLINE Floats look_up(const float *table, Words codes) {
    Floats values = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++)
        values[lane] = table[codes[lane]]; /* gathering instructions are no quicker */
    return values;
}

/* Looks up the lowest four bits of each lane in a table of 16 floats. */
INLINE Floats look_up_16(const float *table, Words codes) {
#if VECTOR_BYTES == 64
    return _mm512_permutexvar_ps((Native)codes, load(table));
#elif VECTOR_BYTES == 32
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), (Native)codes),
                            _mm256_permutevar8x32_ps(load(table + 8), (Native)codes),
                            (Floats)(codes << 28));
#elif defined(WITH_NEON)
    Words bytes = (codes & 15) * 0x04040404 + 0x03020100;
    return (Floats)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), (uint8x16_t)bytes);
#else
    return look_up(table, codes & 15);
#endif
}

/* Looks up each byte, which must be below 16, in a table of 16 bytes. */
#if VECTOR_BYTES == 64
INLINE Words look_up_bytes(const uint8_t *table, Words codes) {
    Native repeated = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (Words)_mm512_shuffle_epi8(repeated, (Native)codes);
}
#elif VECTOR_BYTES == 32
INLINE Words look_up_bytes(const uint8_t *table, Words codes) {
    Native repeated = _mm256_broadcastsi128_si256(load_half(table));
    return (Words)_mm256_shuffle_epi8(repeated, (Native)codes);
}
#elif defined(WITH_NEON)
INLINE Words look_up_bytes(const uint8_t *table, Words codes) {
    return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes);
}
#else
INLINE Words look_up_bytes(const uint8_t *table, Words codes) {
    Words values = {0};
    UNROLLED for (int shift = 0; shift < 32; shift += 8) {
        Words at = codes >> shift & 0xFF;
        values |= (Words){table[at[0]], table[at[1]], table[at[2]], table[at[3]]} << shift;
    }
    return values;
}
#endif

/* With no byte shuffle, inlining or unrolling a block's look-ups would only slow the compiler. */
#if VECTOR_BYTES > 16 || defined(WITH_NEON)
#define INLINE_LOOK_UPS INLINE
#define EACH_LOOK_UP UNROLLED
#else
#define INLINE_LOOK_UPS NOINLINE
#define EACH_LOOK_UP ROLLED
#endif

INLINE int float_bytes(FloatType type) { return type == FLOAT32 ? 4 : 2; }

INLINE Floats load_as(FloatType type, const uint8_t *items, size_t index) {
    const uint8_t *address = items + index * (size_t)float_bytes(type);
    return type == FLOAT16 ? load_f16(address) : type == FLOAT32 ? load(address)
                                                                 : load_bf16(address);
}

INLINE Floats even_lanes(Floats a, Floats b) { return alternate_lanes(a, b, 0); }
INLINE Floats odd_lanes(Floats a, Floats b) { return alternate_lanes(a, b, 1); }

INLINE void transpose(Floats rows[LANES]) {
    UNROLLED for (int round = 0; round < LANE_BITS; round++) {
        Floats mixed[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) {
            const Floats *pair = rows + 2 * i % LANES;
            mixed[i] = alternate_lanes(pair[0], pair[1], 2 * i / LANES);
        }
        UNROLLED for (int i = 0; i < LANES; i++)
            rows[i] = mixed[i];
    }
}

/* Adds up PANEL running sums. A sum along a row keeps that many whatever the vectors' width, so
 * that every instruction set rounds alike. */
INLINE float sum_lanes(const Floats sums[SLICES]) {
    float sum = 0;
    UNROLLED for (int s = 0; s < SLICES; s++)
        for (int lane = 0; lane < LANES; lane++)
            sum += sums[s][lane];
    return sum;
}

/* Adds up PANEL running sums in pairs, which is quicker. It overwrites them. */
INLINE float sum_in_pairs(Floats sums[SLICES]) {
    UNROLLED for (int round = 1; 1 << round <= PANEL; round++)
        UNROLLED for (int s = 0; s < ceil_div(SLICES, 1 << round); s++) {
            Floats a = sums[2 * s], b = sums[(2 * s + 1) % SLICES];
            sums[s] = even_lanes(a, b) + odd_lanes(a, b);
        }
    return sums[0][0];
}

/* Returns the dot product of two rows. */
INLINE float dot_rows(const float *a, const float *b, int size) {
    Floats sums[SLICES] = {0};
    int i = 0;
    for (; i + PANEL <= size; i += PANEL)
        UNROLLED for (int s = 0; s < SLICES; s++)
            sums[s] = multiply_add(load(a + i + s * LANES), load(b + i + s * LANES), sums[s]);
    float sum = sum_lanes(sums);
    for (; i < size; i++)
        sum += a[i] * b[i];
    return sum;
}

/* Returns exp(x), or exactly 0 below -60 to keep slow subnormals out of later arithmetic. NaN stays
 * NaN. */
INLINE Floats exponential(Floats x) {
    Ints vanishes = x < -60.0f;
    x = pick(x > 88.0f, splat(88.0f), x);
    /* x = n ln 2 + r. Adding 1.5 * 2^23 rounds n, and leaves it in the low bits. */
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f));
    Floats n = shifted - 0x1.8p23f;
    Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
    static const float taylor[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 1 / 2.0f, 1, 1};
    Floats series = splat(1 / 720.0f);
    UNROLLED for (int i = 0; i < 6; i++)
        series = multiply_add(series, r, splat(taylor[i]));
    return (Floats)(~vanishes & (Ints)(series * (Floats)(((Words)shifted + 127) << 23)));
}

/* Returns exp(x) with the same bits from every C library, whose expf may differ in the last. */
INLINE float rounded_exp(float x) { return (float)exp(x); }

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

/* Returns x times the normal distribution, whose tail is 1 / (2 * polynomial(|x|)^16) to within
 * 1.5e-7 (Abramowitz and Stegun, 26.2.19). The factor 2^(1/16) stands for that 2. */
INLINE Floats exact_gelu(Floats x) {
    static const float terms[] = {5.3830e-6f, 4.88906e-5f, 3.80036e-5f, 3.2776263e-3f,
                                  0.0211410061f, 0.0498673470f, 1};
    const float root = 1.04427378f;
    Floats size = (Floats)((Words)x & 0x7FFFFFFF), power = splat(terms[0] * root);
    UNROLLED for (int i = 1; i < 7; i++)
        power = multiply_add(power, size, splat(terms[i] * root));
    UNROLLED for (int i = 0; i < 4; i++)
        power *= power;
    return larger(splat(0), x) - size / power;
}

/* Keeps x between the bounds. NaN stays NaN. */
INLINE Floats clamped(Floats x, float low, float high) {
    return pick(x > high, splat(high), pick(x < low, splat(low), x));
}

/* SILU is x * sigmoid(x). GELU_TANH's (1 + tanh(y)) / 2 is sigmoid(2y). */
INLINE Floats activate(OpKind kind, Floats x) {
    if (kind == GELU)
        return exact_gelu(x);
    if (kind == RELU || kind == RELU2)
        return pick(x < 0, splat(0), kind == RELU ? x : x * x);
    Floats gate = kind == GELU_TANH ? 1.59576912f * (x + 0.044715f * x * x * x) : x;
    return x / (1 + exponential(-gate));
}

/* Returns what a GATED_MATMUL makes of its two products. */
INLINE Floats gated_product(const Op *op, Floats gate, Floats up) {
    if (op->activation != CLAMPED_SWIGLU)
        return activate(op->activation, gate) * up;
    gate = clamped(gate, -INFINITY, op->limit);
    up = clamped(up, -op->limit, op->limit) + op->shift;
    return gate / (1 + exponential(-op->parameter * gate)) * up;
}
