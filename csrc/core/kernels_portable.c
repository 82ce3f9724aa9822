/* The kernels in plain C. The vector kernels hand them whatever is too narrow for a vector. */
#include "core/kernels.h"

/* Copies rows of `width` to twice `width` bytes as two pieces, which may overlap. */
NPAR_INLINE void move_short(npar_rows job, int64_t width) {
    for (int64_t row = 0, last = job.cols - width; row < job.rows; row++) {
        char *dst = job.dst + row * job.dst_pitch;
        const char *src = job.src + row * job.src_pitch;
        memcpy(dst, src, (size_t)width);
        memcpy(dst + last, src + last, (size_t)width);
    }
}

static void move(npar_rows job, bool stream) {
    (void)stream;
    if (job.cols > 64 || job.cols < 4)
        for (int64_t row = 0; row < job.rows; row++)
            memcpy(job.dst + row * job.dst_pitch, job.src + row * job.src_pitch, (size_t)job.cols);
    else if (job.cols > 32)
        move_short(job, 32);
    else if (job.cols > 16)
        move_short(job, 16);
    else if (job.cols > 8)
        move_short(job, 8);
    else
        move_short(job, 4);
}

NPAR_INLINE void cast_pair(npar_dtype from, npar_dtype to, npar_rows job, const float *factors) {
    for (int64_t row = 0; row < job.rows; row++) {
        char *restrict dst = job.dst + row * job.dst_pitch;
        const char *restrict src = job.src + row * job.src_pitch;
        for (int64_t col = 0; col < job.cols; col++) {
            float value = npar_load_float(src + col * npar_dtype_size(from), from);
            if (factors) value = npar_product(value, factors[col]);
            npar_store_float(dst + col * npar_dtype_size(to), to, value);
        }
    }
}

NPAR_INLINE void cast_to(npar_dtype to, npar_dtype from, npar_rows job, const float *factors) {
    NPAR_WITH_FLOAT_TYPE(from, cast_pair, to, job, factors)
}

static void cast(npar_rows job, npar_dtype to, npar_dtype from, const float *factors, bool stream) {
    (void)stream;
    NPAR_WITH_FLOAT_TYPE(to, cast_to, from, job, factors)
}

static void stride(npar_rows job, int64_t dst_step, int64_t src_step, int64_t size) {
    NPAR_WITH_SIZE(size, npar_stride_cases, job, dst_step, src_step)
}

static void transpose(npar_rows job, int64_t size) {
    int64_t dst_step = job.dst_pitch;
    job.dst_pitch = size;
    stride(job, dst_step, size, size);
}

static uint64_t weigh(const char *src, int64_t count, int64_t size, const npar_block_keys *keys,
                      int64_t slot) {
    uint64_t sum = 0;
    for (int64_t i = 0; i < count; i++) {
        int16_t word = (uint8_t)src[i];
        if (size == 2) memcpy(&word, src + 2 * i, 2);
        sum += (uint64_t)word * keys->keys[slot + i];
    }
    return sum;
}

static int64_t differ(uint16_t *positions, int64_t most, const char *a, const char *b, int64_t count,
                      int64_t word) {
    int64_t found = 0;
    NPAR_WITH_WORD(word, npar_differ_loop, &found, positions, most, a, b, 0, count)
    return found;
}

static void unpack(char *dst, const char *src, int64_t count, const char *codes) {
    for (int64_t i = 0; i < count; i++) {
        uint8_t byte = (uint8_t)src[i];
        memcpy(dst + 2 * i, (char[]){codes[byte & 15], codes[byte >> 4]}, 2);
    }
}

static void spread(float *dst, const float *values, int64_t count, int64_t run) {
    for (int64_t i = 0; i < count; i++, dst += run) {
        float value = values[i];
        for (int64_t at = 0; at < run; at++) dst[at] = value;
    }
}

static void add_product(float *tile, int64_t pitch, int64_t rows, int64_t cols, npar_product_of product) {
    for (int64_t row = 0; row < rows; row++) {
        const float *left = product.left + row * product.left_pitch;
        for (int64_t col = 0; col < cols; col++) {
            float sum = 0;
            for (int64_t k = 0; k < product.rank; k++)
                sum += left[k] * product.right[k * product.right_pitch + col];
            tile[row * pitch + col] += sum * product.scale;
        }
    }
}

static void fence(void) {}

const npar_kernels npar_kernels_portable = {move,   cast,   transpose, stride,      weigh,
                                            differ, unpack, spread,    add_product, fence};
