/* The vector kernels, written once. Each kernels_<isa>.c defines these primitives and then includes this:
 *
 *   load_bytes, store_bytes       LANES bytes <-> one per lane
 *   load_byte_words               2 * LANES bytes -> one per 16 bits
 *   load_doubles, store_doubles   LANES float64 <-> float32
 *   widen, narrow                 16-bit lanes <-> 32-bit lanes, for values that fit
 *   from_half, to_half            float16 <-> float32
 *   where_above, where_nan        choose per lane
 *   multiply_pairs                signed 16-bit products, each two neighbours added
 *   unequal                       a bit for each word of two vectors, set where they differ
 *   look_up                       for each byte, which is below 16, that entry of a table
 *   zip_low, zip_high             interleave the elements of two vectors, within each 16 bytes
 *   store_squares                 each 16 bytes of a vector to an address of its own
 *   store_alternate               elements to every other place, if the instruction set can
 *   stream_full, stream_half      aligned stores that bypass the cache
 *   fence
 *
 * A row that is not a whole number of vectors ends with a vector that overlaps the one before it. */
#ifndef NPAR_VECTOR_KERNELS_H
#define NPAR_VECTOR_KERNELS_H

#include "core/vector_types.h"

/* How many bytes ahead each loop asks for its source. On Zen 3, which stands here for the CPUs that stop at
 * AVX2, the long leads make a copy a fifth slower. */
#if VECTOR_BYTES == 32
enum { MOVE_LEAD = 512, CAST_LEAD = 2048, WEIGH_LEAD = 1536 };
#else
enum { MOVE_LEAD = 4096, CAST_LEAD = 4096, WEIGH_LEAD = 8192 };
#endif
enum { GAPPED_LEAD = 8192, DIFFER_LEAD = 4096, TRANSPOSE_LEAD_ROWS = 16 };

VECTOR_INLINE vu32 splat(uint32_t value) { return (vu32){0} + value; }

VECTOR_INLINE vu32 load_full(const void *src) {
    vu32 value;
    memcpy(&value, src, sizeof value);
    return value;
}

VECTOR_INLINE vu16 load_half(const char *src) {
    vu16 value;
    memcpy(&value, src, sizeof value);
    return value;
}

VECTOR_INLINE void store_full(char *dst, vu32 value, bool stream) {
    if (stream)
        stream_full(dst, value);
    else
        memcpy(dst, &value, sizeof value);
}

VECTOR_INLINE void store_half(char *dst, vu16 value, bool stream) {
    if (stream)
        stream_half(dst, value);
    else
        memcpy(dst, &value, sizeof value);
}

/* The address is computed as an integer since it need not be valid. `far` stops at the L2 cache. */
VECTOR_INLINE void prefetch(const char *src, int64_t lead, bool far) {
    const void *address = (const void *)((uintptr_t)src + (uintptr_t)lead);
    if (far)
        __builtin_prefetch(address, 0, 1);
    else
        __builtin_prefetch(address, 0, 3);
}

/* The hardware's prefetcher follows one long run well, but starts afresh after each gap between rows. */
VECTOR_INLINE bool has_gaps(npar_rows job, int64_t row_bytes) {
    return job.rows > 1 && row_bytes < 4 * GAPPED_LEAD && job.src_pitch > row_bytes + 2 * NPAR_LINE_BYTES;
}

/* How far ahead in memory a streaming loop should ask for its source. */
VECTOR_INLINE int64_t lead_of(npar_rows job, int64_t row_bytes, int64_t usual) {
    return has_gaps(job, row_bytes) ? (GAPPED_LEAD + row_bytes - 1) / row_bytes * job.src_pitch : usual;
}

/* ---- Copies ---- */

VECTOR_INLINE void move_rows(npar_rows job, bool stream) {
    const bool far = has_gaps(job, job.cols);
    const int64_t lead = stream ? lead_of(job, job.cols, MOVE_LEAD) : 0;
    for (int64_t row = 0; row < job.rows; row++) {
        char *dst = job.dst + row * job.dst_pitch;
        const char *src = job.src + row * job.src_pitch;
        int64_t at = 0, last = job.cols - VECTOR_BYTES;
        if (!stream) {
            /* After the first vector the stores are aligned. */
            store_full(dst, load_full(src), false);
            at = VECTOR_BYTES - (int64_t)((uintptr_t)dst % VECTOR_BYTES);
        }
#pragma GCC unroll 2
        for (; at <= last; at += VECTOR_BYTES) {
            if (stream) prefetch(src + at, lead, far);
            store_full(dst + at, load_full(src + at), stream);
        }
        if (at < job.cols) store_full(dst + last, load_full(src + last), false);
    }
}

TARGET static void move(npar_rows job, bool stream) {
    if (job.cols < VECTOR_BYTES)
        npar_kernels_portable.move(job, false);
    else if (stream)
        move_rows(job, true);
    else
        move_rows(job, false);
}

VECTOR_INLINE void stride_sized(int64_t size, npar_rows job, int64_t dst_step, int64_t src_step) {
#ifdef CAN_STORE_ALTERNATE
    if (size <= 4 && dst_step == 2 * size && src_step == size) {
        int64_t step = VECTOR_BYTES / dst_step, done = job.cols - job.cols % step;
        for (int64_t row = 0; row < job.rows; row++)
            for (int64_t col = 0; col < done; col += step)
                store_alternate(job.dst + row * job.dst_pitch + col * dst_step,
                                load_half(job.src + row * job.src_pitch + col * size), size);
        if (done == job.cols) return;
        job.dst += done * dst_step;
        job.src += done * size;
        job.cols -= done;
    }
#endif
    npar_stride_cases(size, job, dst_step, src_step);
}

TARGET static void stride(npar_rows job, int64_t dst_step, int64_t src_step, int64_t size) {
    NPAR_WITH_SIZE(size, stride_sized, job, dst_step, src_step)
}

/* ---- Transposes ---- */

/* Transposes 16 / size rows of one vector each. Every 16 bytes of them are a square, and shuffling n rows
 * perfectly log2(n) times transposes all the squares at once. */
VECTOR_INLINE void transpose_block(int64_t size, char *dst, int64_t dst_pitch, const char *src,
                                   int64_t src_pitch) {
    const int64_t side = 16 / size;
    vu32 rows[16], shuffled[16];
#pragma GCC unroll 16
    for (int64_t i = 0; i < side; i++) {
        prefetch(src + i * src_pitch, TRANSPOSE_LEAD_ROWS * src_pitch, false);
        rows[i] = load_full(src + i * src_pitch);
    }
#pragma GCC unroll 4
    for (int round = 0; round < __builtin_ctzll((uint64_t)side); round++) {
#pragma GCC unroll 8
        for (int64_t i = 0; i < side / 2; i++) {
            shuffled[2 * i] = zip_low(rows[i], rows[i + side / 2], size);
            shuffled[2 * i + 1] = zip_high(rows[i], rows[i + side / 2], size);
        }
#pragma GCC unroll 16
        for (int64_t i = 0; i < side; i++) rows[i] = shuffled[i];
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < side; i++) store_squares(dst + i * dst_pitch, side * dst_pitch, rows[i]);
}

VECTOR_INLINE void transpose_sized(int64_t size, npar_rows job) {
    const int64_t height = 16 / size, width = VECTOR_BYTES / size;
    if (job.rows < height || job.cols < width) {
        npar_kernels_portable.transpose(job, size);
        return;
    }
    for (int64_t next_row = 0; next_row < job.rows; next_row += height) {
        int64_t row = npar_min(next_row, job.rows - height);
        for (int64_t next_col = 0; next_col < job.cols; next_col += width) {
            int64_t col = npar_min(next_col, job.cols - width);
            transpose_block(size, job.dst + col * job.dst_pitch + row * size, job.dst_pitch,
                            job.src + row * job.src_pitch + col * size, job.src_pitch);
        }
    }
}

TARGET static void transpose(npar_rows job, int64_t size) { NPAR_WITH_SIZE(size, transpose_sized, job) }

/* ---- Casts: scalar.h, a vector at a time ---- */

VECTOR_INLINE vf32 load_floats(const char *src, npar_dtype dtype) {
    switch (dtype) {
    case NPAR_F64:
        return load_doubles(src);
    case NPAR_BF16:
        return (vf32)(widen(load_half(src)) << 16);
    case NPAR_F16:
        return from_half(load_half(src));
    case NPAR_F8_E5M2:
        return from_half(load_bytes(src) << 8);
    case NPAR_F8_E4M3FN: {
        /* Shifted into place, the sign lands on bit 14. Adding 0x80 flips that bit for the NaN alone, and
         * adding 0x4000 carries the sign to bit 15. */
        vu16 code = load_bytes(src) << 7;
        return from_half((code + 0x4000) ^ (~(code + 0x80) & 0x4000)) * 256.0f;
    }
    default:
        return (vf32)load_full(src);
    }
}

VECTOR_INLINE vu32 encode_fp8(vf32 value, npar_format format) {
    uint32_t dropped = 23 - format.mantissa_bits;
    vu32 bits = (vu32)value, magnitude = bits & NPAR_F32_MAGNITUDE;
    vu32 rounder = splat(npar_subnormal_rounder(format)), overflow = splat(format.overflow);
    vu32 rebiased = magnitude - ((127 - format.bias) << 23);
    vu32 normal = (rebiased + ((1u << (dropped - 1)) - 1) + (magnitude >> dropped & 1)) >> dropped;
    vu32 subnormal = (vu32)((vf32)magnitude + (vf32)rounder) - rounder;
    vu32 code = where_above(splat(npar_smallest_normal(format)), magnitude, subnormal, normal);
    code = where_above(code, overflow, overflow, code);
    return where_nan(value, splat(format.nan), code) | (bits >> 24 & 0x80);
}

VECTOR_INLINE void store_floats(char *dst, npar_dtype dtype, vf32 value, bool stream) {
    vu32 bits = (vu32)value;
    switch (dtype) {
    case NPAR_F64:
        store_doubles(dst, value);
        break;
    case NPAR_F32:
        store_full(dst, bits, stream);
        break;
    case NPAR_F16:
        store_half(dst, to_half(value), stream);
        break;
    case NPAR_BF16:
        /* x86's own instruction for this would flush subnormals to zero. */
        bits = where_nan(value, splat(NPAR_F32_NAN), bits + 0x7FFF + (bits >> 16 & 1));
        store_half(dst, narrow(bits >> 16), stream);
        break;
    default:
        store_bytes(dst, encode_fp8(value, npar_format_of(dtype)));
        break;
    }
}

VECTOR_INLINE void cast_pair(npar_dtype from, npar_dtype to, npar_rows job, const float *factors,
                             bool stream) {
    const int64_t src_size = npar_dtype_size(from), dst_size = npar_dtype_size(to);
    const bool far = has_gaps(job, job.cols * src_size);
    const int64_t lead = stream ? lead_of(job, job.cols * src_size, CAST_LEAD) : 0;
    for (int64_t row = 0; row < job.rows; row++) {
        char *dst = job.dst + row * job.dst_pitch;
        const char *src = job.src + row * job.src_pitch;
        for (int64_t col = 0; col <= job.cols - LANES; col += LANES) {
            if (stream) prefetch(src + col * src_size, lead, far);
            vf32 value = load_floats(src + col * src_size, from);
            if (factors) {
                value *= (vf32)load_full(factors + col);
                value = (vf32)where_nan(value, splat(NPAR_F32_NAN), (vu32)value);
            }
            store_floats(dst + col * dst_size, to, value, stream);
        }
    }
}

VECTOR_INLINE void cast_to(npar_dtype to, npar_dtype from, npar_rows job, const float *factors, bool stream) {
    NPAR_WITH_FLOAT_TYPE(from, cast_pair, to, job, factors, stream)
}

TARGET static void cast(npar_rows job, npar_dtype to, npar_dtype from, const float *factors, bool stream) {
    if (job.cols < LANES) {
        npar_kernels_portable.cast(job, to, from, factors, false);
        return;
    }
    NPAR_WITH_FLOAT_TYPE(to, cast_to, from, job, factors, stream)
    if (job.cols % LANES == 0) return;
    int64_t last = job.cols - LANES;
    job.dst += last * npar_dtype_size(to);
    job.src += last * npar_dtype_size(from);
    job.cols = LANES;
    cast(job, to, from, factors ? factors + last : NULL, false);
}

/* ---- Quantized weights ---- */

TARGET static void unpack(char *dst, const char *src, int64_t count, const char *codes) {
    char table[16]; /* which no store can be taken to change */
    memcpy(table, codes, sizeof table);
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        vu32 words = load_byte_words(src + i);
        store_full(dst + 2 * i, look_up(table, (words | words << 4) & 0x0F0F0F0F), false);
    }
    npar_kernels_portable.unpack(dst + 2 * i, src + i, count - i, codes);
}

TARGET static void spread(float *dst, const float *values, int64_t count, int64_t run) {
    for (int64_t i = 0; i < count; i++, dst += run) {
        vu32 value = splat(npar_bits_of(values[i]));
        for (int64_t at = 0; at < run; at += LANES) store_full((char *)(dst + at), value, false);
    }
}

/* ---- Fingerprint ---- */

/* Sums words times each digit of their keys in 32-bit lanes. The top digit's sum may wrap, as it is worth
 * 2^32. For the two below it, a second sum of the products' upper halves recovers what wrapped. */
VECTOR_INLINE uint64_t weigh_vectors(int64_t size, const char *src, int64_t count,
                                     const npar_block_keys *keys, int64_t slot) {
    vu32 low = {0}, middle = {0}, top = {0};
    vi32 low_upper = {0}, middle_upper = {0};
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; i += 2 * LANES) {
        prefetch(src + i * size, WEIGH_LEAD, true);
        vu32 words = size == 1 ? load_byte_words(src + i) : load_full(src + 2 * i);
        vi32 by_low = multiply_pairs(words, load_full(&keys->digits[0][slot + i]));
        vi32 by_middle = multiply_pairs(words, load_full(&keys->digits[1][slot + i]));
        top += (vu32)multiply_pairs(words, load_full(&keys->digits[2][slot + i]));
        low += (vu32)by_low;
        middle += (vu32)by_middle;
        low_upper += by_low >> 16;
        middle_upper += by_middle >> 16;
    }
    /* A block has 1024 products per digit, so no sum of their halves comes near 2^31. */
    vu32 ones = low - ((vu32)low_upper << 16);
    vi32 sixteens = low_upper + (vi32)(middle - ((vu32)middle_upper << 16));
    top += (vu32)middle_upper;
    uint32_t sum_ones = 0, sum_top = 0;
    int32_t sum_sixteens = 0;
    for (int lane = 0; lane < LANES; lane++) {
        sum_ones += ones[lane];
        sum_sixteens += sixteens[lane];
        sum_top += top[lane];
    }
    return sum_ones + ((uint64_t)sum_sixteens << 16) + ((uint64_t)sum_top << 32);
}

TARGET static uint64_t weigh(const char *src, int64_t count, int64_t size, const npar_block_keys *keys,
                             int64_t slot) {
    int64_t whole = count - count % (2 * LANES);
    uint64_t sum = 0;
    if (whole < count)
        sum = npar_kernels_portable.weigh(src + whole * size, count - whole, size, keys, slot + whole);
    if (whole == 0) return sum;
    return sum +
           (size == 1 ? weigh_vectors(1, src, whole, keys, slot) : weigh_vectors(2, src, whole, keys, slot));
}

/* ---- Differences ---- */

/* Lists the set bits, four at a time whether or not there are that many: where few words differ, a branch for
 * each would be mispredicted most of the time. */
VECTOR_INLINE int64_t list_bits(uint16_t *positions, uint64_t bits, int64_t first) {
    int64_t count = __builtin_popcountll(bits);
    do {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++, bits &= bits - 1)
            *positions++ = (uint16_t)(first + __builtin_ctzll(bits | 1ull << 63));
    } while (bits);
    return count;
}

VECTOR_INLINE void differ_sized(int64_t word, int64_t *found, uint16_t *positions, int64_t most,
                                const char *a, const char *b, int64_t count) {
    int64_t first = 0;
    for (; first + 64 <= count && *found <= most; first += 64) {
        uint64_t bits = 0;
#pragma GCC unroll 16
        for (int64_t i = 0; i < 64; i += VECTOR_BYTES / word) {
            int64_t at = (first + i) * word;
            if (i * word % NPAR_LINE_BYTES == 0) prefetch(b + at, DIFFER_LEAD, true);
            bits |= unequal(load_full(a + at), load_full(b + at), word) << i;
        }
        *found += list_bits(positions + *found, bits, first);
    }
    npar_differ_loop(word, found, positions, most, a, b, first, count);
}

TARGET static int64_t differ(uint16_t *positions, int64_t most, const char *a, const char *b, int64_t count,
                             int64_t word) {
    int64_t found = 0;
    NPAR_WITH_WORD(word, differ_sized, &found, positions, most, a, b, count)
    return found;
}

/* ---- Low-rank products ---- */

enum { PRODUCT_ROWS = 4, PRODUCT_VECTORS = 2 };

VECTOR_INLINE void add_product_block(int64_t height, float *tile, int64_t pitch, npar_product_of product) {
    vf32 sums[PRODUCT_ROWS][PRODUCT_VECTORS] = {0};
    for (int64_t k = 0; k < product.rank; k++)
        for (int64_t row = 0; row < height; row++)
            for (int64_t i = 0; i < PRODUCT_VECTORS; i++)
                sums[row][i] += product.left[row * product.left_pitch + k] *
                                (vf32)load_full(product.right + k * product.right_pitch + i * LANES);
    for (int64_t row = 0; row < height; row++)
        for (int64_t i = 0; i < PRODUCT_VECTORS; i++) {
            float *at = tile + row * pitch + i * LANES;
            store_full((char *)at, (vu32)((vf32)load_full(at) + sums[row][i] * product.scale), false);
        }
}

TARGET static void add_product(float *tile, int64_t pitch, int64_t rows, int64_t cols,
                               npar_product_of product) {
    const int64_t width = (int64_t)PRODUCT_VECTORS * LANES, done = cols - cols % width;
    for (int64_t col = 0; col < done; col += width, product.right += width) {
        npar_product_of part = product;
        int64_t row = 0;
        for (; row + PRODUCT_ROWS <= rows; row += PRODUCT_ROWS, part.left += PRODUCT_ROWS * part.left_pitch)
            add_product_block(PRODUCT_ROWS, tile + row * pitch + col, pitch, part);
        for (; row < rows; row++, part.left += part.left_pitch)
            add_product_block(1, tile + row * pitch + col, pitch, part);
    }
    npar_kernels_portable.add_product(tile + done, pitch, rows, cols - done, product);
}

#define VECTOR_KERNELS {move, cast, transpose, stride, weigh, differ, unpack, spread, add_product, fence}

#endif
