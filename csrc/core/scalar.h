/* Conversions of one element. They define the results: the vector kernels match them bit for bit, NaNs
 * included. Like torch, every cast goes through float32 and rounds to nearest, ties to even. */
#ifndef NPAR_SCALAR_H
#define NPAR_SCALAR_H

#include <string.h>

#include "core/dtype.h"

/* For functions whose type and size arguments are constants that must fold into the caller's loop. */
#define NPAR_INLINE static inline __attribute__((always_inline))

#define NPAR_F32_INFINITY 0x7F800000u
#define NPAR_F32_NAN 0x7FC00000u
#define NPAR_F32_MAGNITUDE 0x7FFFFFFFu

NPAR_INLINE uint32_t npar_bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

NPAR_INLINE float npar_float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A format narrower than float32. `overflow` and `nan` are codes without the sign. */
typedef struct {
    uint32_t mantissa_bits, bias, overflow, nan;
} npar_format;

NPAR_INLINE npar_format npar_format_of(npar_dtype dtype) {
    switch (dtype) {
    case NPAR_F16:
        return (npar_format){10, 15, 0x7C00, 0x7E00};
    case NPAR_F8_E5M2:
        return (npar_format){2, 15, 0x7C, 0x7F};
    default:
        return (npar_format){3, 7, 0x7E, 0x7F}; /* e4m3fn has no infinity and saturates */
    }
}

/* The bits of the format's smallest normal number, as a float32. */
NPAR_INLINE uint32_t npar_smallest_normal(npar_format format) { return (128 - format.bias) << 23; }

/* The bits of the float32 whose last place is worth the format's smallest subnormal. Adding it to a tiny
 * number makes the hardware do the rounding. */
NPAR_INLINE uint32_t npar_subnormal_rounder(npar_format format) {
    return npar_smallest_normal(format) + ((23 - format.mantissa_bits) << 23);
}

NPAR_INLINE uint32_t npar_encode(float value, npar_dtype dtype) {
    uint32_t bits = npar_bits_of(value), magnitude = bits & NPAR_F32_MAGNITUDE;
    if (dtype == NPAR_BF16)
        return (magnitude > NPAR_F32_INFINITY ? NPAR_F32_NAN : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;

    npar_format format = npar_format_of(dtype);
    uint32_t dropped = 23 - format.mantissa_bits, rounder = npar_subnormal_rounder(format);
    uint32_t rebiased = magnitude - ((127 - format.bias) << 23);
    uint32_t normal = (rebiased + (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
    uint32_t subnormal = npar_bits_of(npar_float_of(magnitude) + npar_float_of(rounder)) - rounder;
    uint32_t code = magnitude < npar_smallest_normal(format) ? subnormal : normal;
    if (code > format.overflow) code = format.overflow;
    /* Conversion instructions keep the top of a NaN's payload. */
    if (magnitude > NPAR_F32_INFINITY) code = format.nan | (magnitude & 0x7FFFFF) >> dropped;
    return code | bits >> 31 << (8 * npar_dtype_size(dtype) - 1);
}

NPAR_INLINE float npar_decode_half(uint32_t half) {
    uint32_t magnitude = half & 0x7FFF, bits = (magnitude << 13) + ((127 - 15) << 23);
    if (magnitude < 0x400) bits = npar_bits_of((float)(int32_t)magnitude * 0x1p-24f);
    if (magnitude >= 0x7C00) bits |= magnitude > 0x7C00 ? NPAR_F32_NAN : NPAR_F32_INFINITY;
    return npar_float_of(bits | (half & 0x8000) << 16);
}

NPAR_INLINE float npar_load_float(const char *src, npar_dtype dtype) {
    if (dtype == NPAR_F64) {
        double wide;
        memcpy(&wide, src, sizeof wide);
        return (float)wide;
    }
    uint32_t code = 0;
    memcpy(&code, src, (size_t)npar_dtype_size(dtype));
    switch (dtype) {
    case NPAR_BF16:
        return npar_float_of(code << 16);
    case NPAR_F16:
        return npar_decode_half(code);
    case NPAR_F8_E5M2:
        return npar_decode_half(code << 8);
    case NPAR_F8_E4M3FN: {
        /* Laid out as a float16 it is 256 times too small. A carry out of the 7 bits marks the NaN. */
        uint32_t magnitude = (code & 0x7F) << 7;
        return npar_decode_half((code & 0x80) << 8 | magnitude | ((magnitude + 0x80) & 0x4000)) * 256.0f;
    }
    default:
        return npar_float_of(code);
    }
}

NPAR_INLINE void npar_store_float(char *dst, npar_dtype dtype, float value) {
    if (dtype == NPAR_F64) {
        double wide = value;
        memcpy(dst, &wide, sizeof wide);
    } else {
        uint32_t code = dtype == NPAR_F32 ? npar_bits_of(value) : npar_encode(value, dtype);
        memcpy(dst, &code, (size_t)npar_dtype_size(dtype));
    }
}

/* CPUs disagree on which NaN a product gives, so every one becomes the same. */
NPAR_INLINE float npar_product(float value, float factor) {
    float product = value * factor;
    return product == product ? product : npar_float_of(NPAR_F32_NAN);
}

#endif
