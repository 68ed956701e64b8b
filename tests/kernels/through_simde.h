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
