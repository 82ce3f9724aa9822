/* The inner loops, as one table per instruction set. All tables give the same bits. */
#ifndef NPAR_KERNELS_H
#define NPAR_KERNELS_H

#include <stdbool.h>

#include "core/scalar.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "neuronpar needs a little-endian machine"
#endif

/* Rows of adjacent elements. A pitch is the distance in bytes from one row to the next. */
typedef struct {
    char *dst;
    const char *src;
    int64_t dst_pitch, src_pitch, rows, cols;
} npar_rows;

/* The keys of the words in one block of the fingerprint, in the forms that the kernels want. */
enum { NPAR_BLOCK_WORDS = 2048, NPAR_KEY_DIGITS = 3 };
typedef struct {
    /* Balanced base-65536 digits of each key, least significant first. */
    _Alignas(64) int16_t digits[NPAR_KEY_DIGITS][NPAR_BLOCK_WORDS];
    uint64_t keys[NPAR_BLOCK_WORDS];
    uint64_t sum_before[NPAR_BLOCK_WORDS + 1];
} npar_block_keys;

/* Matrices of float32 with dense rows, `rank` wide on the left and `rank` high on the right. A pitch counts
 * elements. */
typedef struct {
    const float *left, *right;
    int64_t left_pitch, right_pitch, rank;
    float scale;
} npar_product_of;

enum { NPAR_LINE_BYTES = 64, NPAR_DIFFER_SLACK = 64, NPAR_SPREAD_SLACK = 16 };

/* `stream` asks for stores that bypass the cache; each destination row must then be whole cache lines. */
typedef struct {
    /* Copies rows of `cols` bytes. */
    void (*move)(npar_rows job, bool stream);
    /* Converts between floating-point types, multiplying column c by factors[c] unless that is NULL. */
    void (*cast)(npar_rows job, npar_dtype to, npar_dtype from, const float *factors, bool stream);
    /* Element (r, c) of the source becomes element (c, r). */
    void (*transpose)(npar_rows job, int64_t size);
    /* Copies rows whose elements lie `dst_step` and `src_step` bytes apart. */
    void (*stride)(npar_rows job, int64_t dst_step, int64_t src_step, int64_t size);
    /* The sum of word i times key `slot + i`, over `count` unsigned bytes or signed 16-bit words. */
    uint64_t (*weigh)(const char *src, int64_t count, int64_t size, const npar_block_keys *keys,
                      int64_t slot);
    /* Lists which of `count` words, at most 2^16, differ, and returns how many. It stops once there are more
     * than `most`, and may write NPAR_DIFFER_SLACK positions beyond that many. */
    int64_t (*differ)(uint16_t *positions, int64_t most, const char *a, const char *b, int64_t count,
                      int64_t word);
    /* For each of `count` bytes, writes the `codes` of its low and its high half. The source may be the
     * second half of the destination. */
    void (*unpack)(char *dst, const char *src, int64_t count, const char *codes);
    /* Writes each of `count` values `run` times, and then up to NPAR_SPREAD_SLACK floats that mean nothing.
     */
    void (*spread)(float *dst, const float *values, int64_t count, int64_t run);
    /* Adds the scaled product to a tile. Each sum runs over the rank in order. A NaN's bits may differ. */
    void (*add_product)(float *tile, int64_t pitch, int64_t rows, int64_t cols, npar_product_of product);
    /* Orders earlier streaming stores before every later store. */
    void (*fence)(void);
} npar_kernels;

extern const npar_kernels npar_kernels_portable, npar_kernels_avx2, npar_kernels_avx512, npar_kernels_neon;

/* The table for npar_cpu_level(). */
const npar_kernels *npar_active_kernels(void);

NPAR_INLINE int64_t npar_min(int64_t a, int64_t b) { return a < b ? a : b; }

/* Runs `call(constant, ...)` with the value of `dtype` or `size` as the constant, so that each case
 * compiles to a loop of its own. */
#define NPAR_WITH_FLOAT_TYPE(dtype, call, ...)                                                               \
    switch (dtype) {                                                                                         \
    case NPAR_F64:                                                                                           \
        call(NPAR_F64, __VA_ARGS__);                                                                         \
        break;                                                                                               \
    case NPAR_F32:                                                                                           \
        call(NPAR_F32, __VA_ARGS__);                                                                         \
        break;                                                                                               \
    case NPAR_BF16:                                                                                          \
        call(NPAR_BF16, __VA_ARGS__);                                                                        \
        break;                                                                                               \
    case NPAR_F16:                                                                                           \
        call(NPAR_F16, __VA_ARGS__);                                                                         \
        break;                                                                                               \
    case NPAR_F8_E4M3FN:                                                                                     \
        call(NPAR_F8_E4M3FN, __VA_ARGS__);                                                                   \
        break;                                                                                               \
    default:                                                                                                 \
        call(NPAR_F8_E5M2, __VA_ARGS__);                                                                     \
        break;                                                                                               \
    }

#define NPAR_WITH_SIZE(size, call, ...)                                                                      \
    switch (size) {                                                                                          \
    case 1:                                                                                                  \
        call(1, __VA_ARGS__);                                                                                \
        break;                                                                                               \
    case 2:                                                                                                  \
        call(2, __VA_ARGS__);                                                                                \
        break;                                                                                               \
    case 4:                                                                                                  \
        call(4, __VA_ARGS__);                                                                                \
        break;                                                                                               \
    case 8:                                                                                                  \
        call(8, __VA_ARGS__);                                                                                \
        break;                                                                                               \
    default:                                                                                                 \
        call(16, __VA_ARGS__);                                                                               \
        break;                                                                                               \
    }

#define NPAR_WITH_WORD(word, call, ...)                                                                      \
    switch (word) {                                                                                          \
    case 1:                                                                                                  \
        call(1, __VA_ARGS__);                                                                                \
        break;                                                                                               \
    case 2:                                                                                                  \
        call(2, __VA_ARGS__);                                                                                \
        break;                                                                                               \
    default:                                                                                                 \
        call(4, __VA_ARGS__);                                                                                \
        break;                                                                                               \
    }

/* `differ` from word `first` on, where `*found` have been listed already. */
NPAR_INLINE void npar_differ_loop(int64_t word, int64_t *found, uint16_t *positions, int64_t most,
                                  const char *a, const char *b, int64_t first, int64_t count) {
    for (int64_t i = first; i < count && *found <= most; i++) {
        positions[*found] = (uint16_t)i;
        *found += memcmp(a + i * word, b + i * word, (size_t)word) != 0;
    }
}

NPAR_INLINE void npar_stride_loop(int64_t size, npar_rows job, int64_t dst_step, int64_t src_step) {
    for (int64_t row = 0; row < job.rows; row++) {
        char *restrict dst = job.dst + row * job.dst_pitch;
        const char *restrict src = job.src + row * job.src_pitch;
#pragma GCC unroll 4
        for (int64_t col = 0; col < job.cols; col++)
            memcpy(dst + col * dst_step, src + col * src_step, (size_t)size);
    }
}

/* Makes the common steps constants, which lets the compiler vectorize for the caller's instruction set. */
NPAR_INLINE void npar_stride_cases(int64_t size, npar_rows job, int64_t dst_step, int64_t src_step) {
    if (dst_step == size && src_step == 0)
        npar_stride_loop(size, job, size, 0);
    else if (dst_step == size && src_step == 2 * size)
        npar_stride_loop(size, job, size, 2 * size);
    else if (dst_step == size && src_step == -size)
        npar_stride_loop(size, job, size, -size);
    else
        npar_stride_loop(size, job, dst_step, src_step);
}

#endif
