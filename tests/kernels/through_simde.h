/* Put before the kernels' source, this makes SIMDe stand in for x86's intrinsics. */
#define THROUGH_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

/* Debian 12's release misspells one alias and lacks four conversions, made here from halves. */
#undef _mm512_madd_epi16
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define __mmask64 simde__mmask64

#define BY_HALVES(Out, HalfOut, In, HalfIn, vector, convert)                                       \
    ({                                                                                             \
        union { In whole; HalfIn halves[2]; } in = {vector};                                       \
        union { HalfOut halves[2]; Out whole; } out = {                                            \
            {convert(in.halves[0]), convert(in.halves[1])}};                                       \
        out.whole;                                                                                 \
    })
#define NEAREST_HALVES(v) _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)

#define _mm512_cvtph_ps(v) BY_HALVES(__m512, __m256, __m256i, __m128i, v, _mm256_cvtph_ps)
#define _mm512_cvtps_ph(v, nearest) BY_HALVES(__m256i, __m128i, __m512, __m256, v, NEAREST_HALVES)
#define _mm512_cvtepu16_epi32(v)                                                                   \
    BY_HALVES(__m512i, __m256i, __m256i, __m128i, v, _mm256_cvtepu16_epi32)
#define WIDEN_EIGHT(bytes) _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes))
#define _mm512_cvtepi8_epi32(v) BY_HALVES(__m512i, __m256i, __m128i, int64_t, v, WIDEN_EIGHT)

/* SIMDe has no AMX. These follow Intel's manual, for the instructions that amx.c uses. */
static _Thread_local struct {
    struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes;
    union {
        int8_t bytes[64];
        int32_t sums[16];
    } rows[8][16];
} amx __attribute__((unused));
__attribute__((weak)) long tile_products;

#define EACH_ROW(tile) for (int row = 0; row < amx.shapes.rows[tile]; row++)
#define _tile_loadconfig(address) memcpy(&amx.shapes, address, sizeof amx.shapes)
#define _tile_release() memset(&amx, 0, sizeof amx)
#define _tile_zero(tile) memset(amx.rows[tile], 0, sizeof amx.rows[tile])
#define _tile_loadd(tile, base, stride)                                                            \
    EACH_ROW(tile)                                                                                 \
    memcpy(&amx.rows[tile][row], (const char *)(base) + row * (stride), amx.shapes.row_bytes[tile])
#define _tile_stored(tile, base, stride)                                                           \
    EACH_ROW(tile)                                                                                 \
    memcpy((char *)(base) + row * (stride), &amx.rows[tile][row], amx.shapes.row_bytes[tile])
#define _tile_dpbssd(out, a, b)                                                                    \
    tile_products++;                                                                               \
    EACH_ROW(out)                                                                                  \
    for (int k = 0; k < amx.shapes.row_bytes[a]; k++)                                              \
        for (int n = 0; n < amx.shapes.row_bytes[out] / 4; n++)                                    \
            amx.rows[out][row].sums[n] +=                                                          \
                amx.rows[a][row].bytes[k] * amx.rows[b][k / 4].bytes[4 * n + k % 4]
