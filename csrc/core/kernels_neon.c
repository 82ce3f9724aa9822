/* The primitives of vector_kernels.h in NEON. */
#include "core/kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define VECTOR_BYTES 16
#define TARGET
#include "core/vector_types.h"

VECTOR_INLINE vu32 widen(vu16 value) { return (vu32)vmovl_u16((uint16x4_t)value); }
VECTOR_INLINE vu16 narrow(vu32 value) { return (vu16)vmovn_u32((uint32x4_t)value); }

VECTOR_INLINE vu16 load_bytes(const char *src) {
    uint32_t bytes;
    memcpy(&bytes, src, sizeof bytes);
    return (vu16)vget_low_u16(vmovl_u8(vcreate_u8(bytes)));
}

VECTOR_INLINE void store_bytes(char *dst, vu32 value) {
    uint16x4_t words = (uint16x4_t)narrow(value);
    uint32_t bytes = vget_lane_u32((uint32x2_t)vmovn_u16(vcombine_u16(words, words)), 0);
    memcpy(dst, &bytes, sizeof bytes);
}

VECTOR_INLINE vu32 load_byte_words(const char *src) { return (vu32)vmovl_u8(vld1_u8((const uint8_t *)src)); }

VECTOR_INLINE vf32 load_doubles(const char *src) {
    float64x2_t low = (float64x2_t)vld1q_u8((const uint8_t *)src);
    return (vf32)vcvt_high_f32_f64(vcvt_f32_f64(low), (float64x2_t)vld1q_u8((const uint8_t *)src + 16));
}

VECTOR_INLINE void store_doubles(char *dst, vf32 value) {
    vst1q_u8((uint8_t *)dst, (uint8x16_t)vcvt_f64_f32(vget_low_f32((float32x4_t)value)));
    vst1q_u8((uint8_t *)dst + 16, (uint8x16_t)vcvt_high_f64_f32((float32x4_t)value));
}

VECTOR_INLINE vf32 from_half(vu16 value) {
    float32x4_t wide = vcvt_f32_f16((float16x4_t)value);
    /* Else gcc drops a round trip through float32, and signalling NaNs come out unquieted. */
    __asm__("" : "+w"(wide));
    return (vf32)wide;
}

VECTOR_INLINE vu16 to_half(vf32 value) { return (vu16)vcvt_f16_f32((float32x4_t)value); }

VECTOR_INLINE vu32 where_above(vu32 a, vu32 b, vu32 yes, vu32 no) {
    return (vu32)vbslq_u32((uint32x4_t)((vi32)a > (vi32)b), (uint32x4_t)yes, (uint32x4_t)no);
}

VECTOR_INLINE vu32 where_nan(vf32 value, vu32 yes, vu32 no) {
    return (vu32)vbslq_u32(vceqq_f32((float32x4_t)value, (float32x4_t)value), (uint32x4_t)no,
                           (uint32x4_t)yes);
}

VECTOR_INLINE vi32 multiply_pairs(vu32 a, vu32 b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (vi32)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

VECTOR_INLINE uint64_t unequal(vu32 a, vu32 b, int64_t word) {
    const uint16x8_t bits = {1, 2, 4, 8, 16, 32, 64, 128};
    if (word == 4) return vaddvq_u32(vbicq_u32((uint32x4_t){1, 2, 4, 8}, (uint32x4_t)(a == b)));
    if (word == 2) return vaddvq_u16(vbicq_u16(bits, vceqq_u16((uint16x8_t)a, (uint16x8_t)b)));
    uint8x16_t same = vceqq_u8((uint8x16_t)a, (uint8x16_t)b);
    uint8x8_t low = vbic_u8(vmovn_u16(bits), vget_low_u8(same)),
              high = vbic_u8(vmovn_u16(bits), vget_high_u8(same));
    return vaddv_u8(low) | (uint64_t)vaddv_u8(high) << 8;
}

VECTOR_INLINE vu32 look_up(const char *table, vu32 indices) {
    return (vu32)vqtbl1q_u8(vld1q_u8((const uint8_t *)table), (uint8x16_t)indices);
}

VECTOR_INLINE vu32 zip_low(vu32 a, vu32 b, int64_t size) {
    switch (size) {
    case 1:
        return (vu32)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b);
    case 2:
        return (vu32)vzip1q_u16((uint16x8_t)a, (uint16x8_t)b);
    case 4:
        return (vu32)vzip1q_u32((uint32x4_t)a, (uint32x4_t)b);
    default:
        return (vu32)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b);
    }
}

VECTOR_INLINE vu32 zip_high(vu32 a, vu32 b, int64_t size) {
    switch (size) {
    case 1:
        return (vu32)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b);
    case 2:
        return (vu32)vzip2q_u16((uint16x8_t)a, (uint16x8_t)b);
    case 4:
        return (vu32)vzip2q_u32((uint32x4_t)a, (uint32x4_t)b);
    default:
        return (vu32)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b);
    }
}

VECTOR_INLINE void store_squares(char *dst, int64_t pitch, vu32 value) {
    (void)pitch;
    memcpy(dst, &value, sizeof value);
}

/* Arm cores notice a run of whole-line stores and bypass the cache by themselves. */
VECTOR_INLINE void stream_full(char *dst, vu32 value) { memcpy(dst, &value, sizeof value); }
VECTOR_INLINE void stream_half(char *dst, vu16 value) { memcpy(dst, &value, sizeof value); }
static void fence(void) {}

#include "core/vector_kernels.h"

const npar_kernels npar_kernels_neon = VECTOR_KERNELS;
#endif
