/* The primitives of vector_kernels.h in AVX2 and F16C. */
#include "core/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define VECTOR_BYTES 32
#define TARGET __attribute__((target("avx2,f16c")))
#include "core/vector_types.h"

VECTOR_INLINE vu32 widen(vu16 value) { return (vu32)_mm256_cvtepu16_epi32((__m128i)value); }

VECTOR_INLINE vu16 narrow(vu32 value) {
    return (vu16)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)value),
                                  _mm256_extracti128_si256((__m256i)value, 1));
}

VECTOR_INLINE vu16 load_bytes(const char *src) {
    return (vu16)_mm_cvtepu8_epi16(_mm_loadl_epi64((const void *)src));
}

VECTOR_INLINE void store_bytes(char *dst, vu32 value) {
    __m128i words = (__m128i)narrow(value);
    _mm_storel_epi64((void *)dst, _mm_packus_epi16(words, words));
}

VECTOR_INLINE vu32 load_byte_words(const char *src) {
    return (vu32)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)src));
}

VECTOR_INLINE vf32 load_doubles(const char *src) {
    __m256d low = _mm256_loadu_pd((const void *)src), high = _mm256_loadu_pd((const void *)(src + 32));
    return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}

VECTOR_INLINE void store_doubles(char *dst, vf32 value) {
    _mm256_storeu_pd((void *)dst, _mm256_cvtps_pd(_mm256_castps256_ps128(value)));
    _mm256_storeu_pd((void *)(dst + 32), _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1)));
}

VECTOR_INLINE vf32 from_half(vu16 value) { return _mm256_cvtph_ps((__m128i)value); }
VECTOR_INLINE vu16 to_half(vf32 value) { return (vu16)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }

VECTOR_INLINE vu32 where_above(vu32 a, vu32 b, vu32 yes, vu32 no) {
    return (vu32)_mm256_blendv_ps((vf32)no, (vf32)yes, (vf32)((vi32)a > (vi32)b));
}

VECTOR_INLINE vu32 where_nan(vf32 value, vu32 yes, vu32 no) {
    return (vu32)_mm256_blendv_ps((vf32)no, (vf32)yes, _mm256_cmp_ps(value, value, _CMP_UNORD_Q));
}

VECTOR_INLINE vi32 multiply_pairs(vu32 a, vu32 b) { return (vi32)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

VECTOR_INLINE uint64_t unequal(vu32 a, vu32 b, int64_t word) {
    if (word == 1) return ~(uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8((__m256i)a, (__m256i)b));
    if (word == 4) return (uint32_t)_mm256_movemask_ps((vf32)(a == b)) ^ 0xFF;
    __m256i same = _mm256_cmpeq_epi16((__m256i)a, (__m256i)b);
    __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(same), _mm256_extracti128_si256(same, 1));
    return (uint32_t)_mm_movemask_epi8(bytes) ^ 0xFFFF;
}

VECTOR_INLINE vu32 look_up(const char *table, vu32 indices) {
    return (vu32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)),
                                     (__m256i)indices);
}

VECTOR_INLINE vu32 zip_low(vu32 a, vu32 b, int64_t size) {
    switch (size) {
    case 1:
        return (vu32)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b);
    case 2:
        return (vu32)_mm256_unpacklo_epi16((__m256i)a, (__m256i)b);
    case 4:
        return (vu32)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b);
    default:
        return (vu32)_mm256_unpacklo_epi64((__m256i)a, (__m256i)b);
    }
}

VECTOR_INLINE vu32 zip_high(vu32 a, vu32 b, int64_t size) {
    switch (size) {
    case 1:
        return (vu32)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b);
    case 2:
        return (vu32)_mm256_unpackhi_epi16((__m256i)a, (__m256i)b);
    case 4:
        return (vu32)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
    default:
        return (vu32)_mm256_unpackhi_epi64((__m256i)a, (__m256i)b);
    }
}

VECTOR_INLINE void store_squares(char *dst, int64_t pitch, vu32 value) {
    _mm_storeu_si128((void *)dst, _mm256_castsi256_si128((__m256i)value));
    _mm_storeu_si128((void *)(dst + pitch), _mm256_extracti128_si256((__m256i)value, 1));
}

VECTOR_INLINE void stream_full(char *dst, vu32 value) { _mm256_stream_si256((void *)dst, (__m256i)value); }
VECTOR_INLINE void stream_half(char *dst, vu16 value) { _mm_stream_si128((void *)dst, (__m128i)value); }
static void fence(void) { _mm_sfence(); }

#include "core/vector_kernels.h"

const npar_kernels npar_kernels_avx2 = VECTOR_KERNELS;
#endif
