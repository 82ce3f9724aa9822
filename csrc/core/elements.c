/* What a tile does to the elements of a matrix, around the kernels. */
#include <string.h>

#include "core/runner.h"

/* An element is infinite or NaN when all the bits of `mask` are set. `range` ranks the largest values. */
static const struct {
    uint64_t mask;
    int range;
} floats[NPAR_DTYPE_COUNT] = {
    [NPAR_F8_E4M3FN] = {0x7F, 1}, [NPAR_F8_E5M2] = {0x7C, 2},   [NPAR_F16] = {0x7C00, 3},
    [NPAR_BF16] = {0x7F80, 4},    [NPAR_F32] = {0x7F800000, 5}, [NPAR_F64] = {0x7FF0000000000000, 6},
};

#define ANY_MASKED(type)                                                                                     \
    {                                                                                                        \
        type any = 0, bits;                                                                                  \
        for (int64_t i = 0; i < count; i++) {                                                                \
            memcpy(&bits, data + i * (int64_t)sizeof bits, sizeof bits);                                     \
            any |= (type)(bits & (type)floats[dtype].mask) == (type)floats[dtype].mask;                      \
        }                                                                                                    \
        return any;                                                                                          \
    }

static bool any_special(const char *data, int64_t count, npar_dtype dtype) {
    int64_t size = npar_dtype_size(dtype);
    if (size == 1) ANY_MASKED(uint8_t)
    if (size == 2) ANY_MASKED(uint16_t)
    if (size == 4) ANY_MASKED(uint32_t)
    ANY_MASKED(uint64_t)
}

static npar_matrix transposed(npar_matrix m) {
    return (npar_matrix){m.data, m.col_stride, m.row_stride, m.dtype};
}

static bool overflowed(npar_matrix dst, npar_matrix src, int64_t rows, int64_t cols) {
    int64_t size = npar_dtype_size(dst.dtype);
    if (dst.col_stride != size && dst.row_stride == size)
        return overflowed(transposed(dst), transposed(src), cols, rows);
    for (int64_t r = 0; r < rows; r++) {
        if (dst.col_stride == size && !any_special(npar_from_element(dst, r, 0).data, cols, dst.dtype))
            continue;
        for (int64_t c = 0; c < cols; c++)
            if (any_special(npar_from_element(dst, r, c).data, 1, dst.dtype) &&
                !any_special(npar_from_element(src, r, c).data, 1, src.dtype))
                return true;
    }
    return false;
}

bool npar_transfer(npar_matrix dst, npar_matrix src, int64_t rows, int64_t cols, const npar_scale *scale,
                   bool stream) {
    bool narrows = floats[dst.dtype].range < floats[scale ? NPAR_BF16 : src.dtype].range;
    if (scale)
        npar_matrix_dequantize(&dst, &src, rows, cols, scale);
    else
        npar_matrix_copy(&dst, &src, rows, cols, stream && !narrows);
    return narrows && overflowed(dst, src, rows, cols);
}

#define COUNT_UNEQUAL(type)                                                                                  \
    {                                                                                                        \
        int32_t unequal = 0;                                                                                 \
        for (int64_t i = 0; i < count; i++) {                                                                \
            type left, right;                                                                                \
            memcpy(&left, x + i * (int64_t)sizeof left, sizeof left);                                        \
            memcpy(&right, y + i * (int64_t)sizeof right, sizeof right);                                     \
            unequal += left != right;                                                                        \
        }                                                                                                    \
        return unequal;                                                                                      \
    }

/* `count` is that of a tile at most. */
static int64_t count_unequal(const char *x, const char *y, int64_t count, int64_t size) {
    if (size == 1) COUNT_UNEQUAL(uint8_t)
    if (size == 2) COUNT_UNEQUAL(uint16_t)
    if (size == 4) COUNT_UNEQUAL(uint32_t)
    if (size == 8) COUNT_UNEQUAL(uint64_t)
    COUNT_UNEQUAL(__int128)
}

int64_t npar_count_differences(npar_matrix a, npar_matrix b, npar_box box, npar_box *first) {
    int64_t size = npar_dtype_size(a.dtype), count = 0;
    for (int64_t r = 0; r < box.rows; r++) {
        const char *x = npar_from_element(a, r, 0).data, *y = npar_from_element(b, r, 0).data;
        if (!memcmp(x, y, (size_t)(box.cols * size))) continue;
        if (!count) {
            int64_t byte = 0;
            while (byte < box.cols * size - 1 && x[byte] == y[byte]) byte++;
            *first = (npar_box){box.row + r, box.col + byte / size, 1, 1};
        }
        count += count_unequal(x, y, box.cols, size);
    }
    return count;
}
