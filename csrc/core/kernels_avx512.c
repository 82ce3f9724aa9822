/* The primitives of vector_kernels.h in AVX-512. */
#include "core/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define VECTOR_BYTES 64
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#define CAN_STORE_ALTERNATE
#include "core/vector_types.h"

VECTOR_INLINE vu16 load_bytes(const char *src) {
    return (vu16)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)src));
}
VECTOR_INLINE void store_bytes(char *dst, vu32 value) {
    _mm_storeu_si128((void *)dst, _mm512_cvtepi32_epi8((__m512i)value));
}
VECTOR_INLINE vu32 load_byte_words(const char *src) {
    return (vu32)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)src));
}

VECTOR_INLINE vf32 load_doubles(const char *src) {
    __m256 low = _mm512_cvtpd_ps(_mm512_loadu_pd(src)), high = _mm512_cvtpd_ps(_mm512_loadu_pd(src + 64));
    return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
}

VECTOR_INLINE void store_doubles(char *dst, vf32 value) {
    _mm512_storeu_pd(dst, _mm512_cvtps_pd(_mm512_castps512_ps256(value)));
    _mm512_storeu_pd(dst + 64, _mm512_cvtps_pd(_mm512_extractf32x8_ps(value, 1)));
}

VECTOR_INLINE vu32 widen(vu16 value) { return (vu32)_mm512_cvtepu16_epi32((__m256i)value); }
VECTOR_INLINE vu16 narrow(vu32 value) { return (vu16)_mm512_cvtepi32_epi16((__m512i)value); }
VECTOR_INLINE vf32 from_half(vu16 value) { return _mm512_cvtph_ps((__m256i)value); }
VECTOR_INLINE vu16 to_half(vf32 value) {
    return (vu16)_mm512_maskz_cvtps_ph(0xFFFF, value, _MM_FROUND_TO_NEAREST_INT);
}

VECTOR_INLINE vu32 where_above(vu32 a, vu32 b, vu32 yes, vu32 no) {
    return (vu32)_mm512_mask_mov_epi32((__m512i)no, _mm512_cmpgt_epi32_mask((__m512i)a, (__m512i)b),
                                       (__m512i)yes);
}

VECTOR_INLINE vu32 where_nan(vf32 value, vu32 yes, vu32 no) {
    return (vu32)_mm512_mask_mov_epi32((__m512i)no, _mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q),
                                       (__m512i)yes);
}

VECTOR_INLINE vi32 multiply_pairs(vu32 a, vu32 b) { return (vi32)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

VECTOR_INLINE uint64_t unequal(vu32 a, vu32 b, int64_t word) {
    switch (word) {
    case 1:
        return _mm512_cmpneq_epi8_mask((__m512i)a, (__m512i)b);
    case 2:
        return _mm512_cmpneq_epi16_mask((__m512i)a, (__m512i)b);
    default:
        return _mm512_cmpneq_epi32_mask((__m512i)a, (__m512i)b);
    }
}

VECTOR_INLINE vu32 look_up(const char *table, vu32 indices) {
    return (vu32)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)),
                                     (__m512i)indices);
}

VECTOR_INLINE vu32 zip_low(vu32 a, vu32 b, int64_t size) {
    switch (size) {
    case 1:
        return (vu32)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b);
    case 2:
        return (vu32)_mm512_unpacklo_epi16((__m512i)a, (__m512i)b);
    case 4:
        return (vu32)_mm512_unpacklo_epi32((__m512i)a, (__m512i)b);
    default:
        return (vu32)_mm512_unpacklo_epi64((__m512i)a, (__m512i)b);
    }
}

VECTOR_INLINE vu32 zip_high(vu32 a, vu32 b, int64_t size) {
    switch (size) {
    case 1:
        return (vu32)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b);
    case 2:
        return (vu32)_mm512_unpackhi_epi16((__m512i)a, (__m512i)b);
    case 4:
        return (vu32)_mm512_unpackhi_epi32((__m512i)a, (__m512i)b);
    default:
        return (vu32)_mm512_unpackhi_epi64((__m512i)a, (__m512i)b);
    }
}

VECTOR_INLINE void store_squares(char *dst, int64_t pitch, vu32 value) {
    _mm_storeu_si128((void *)dst, _mm512_castsi512_si128((__m512i)value));
    _mm_storeu_si128((void *)(dst + pitch), _mm512_extracti32x4_epi32((__m512i)value, 1));
    _mm_storeu_si128((void *)(dst + 2 * pitch), _mm512_extracti32x4_epi32((__m512i)value, 2));
    _mm_storeu_si128((void *)(dst + 3 * pitch), _mm512_extracti32x4_epi32((__m512i)value, 3));
}

VECTOR_INLINE void store_alternate(char *dst, vu16 value, int64_t size) {
    switch (size) {
    case 1:
        _mm512_mask_storeu_epi8(dst, 0x5555555555555555u, _mm512_cvtepu8_epi16((__m256i)value));
        break;
    case 2:
        _mm512_mask_storeu_epi16(dst, 0x55555555u, _mm512_cvtepu16_epi32((__m256i)value));
        break;
    default:
        _mm512_mask_storeu_epi32(dst, 0x5555u, _mm512_cvtepu32_epi64((__m256i)value));
        break;
    }
}

VECTOR_INLINE void stream_full(char *dst, vu32 value) { _mm512_stream_si512((void *)dst, (__m512i)value); }
VECTOR_INLINE void stream_half(char *dst, vu16 value) { _mm256_stream_si256((void *)dst, (__m256i)value); }
static void fence(void) { _mm_sfence(); }

#include "core/vector_kernels.h"

const npar_kernels npar_kernels_avx512 = VECTOR_KERNELS;
#endif
