/* The kernels on one strided matrix, on the calling thread. None of them allocates or fails, assumes any
 * alignment, writes a byte outside the elements, or reads one before or after a row. */
#ifndef NPAR_MATRIX_H
#define NPAR_MATRIX_H

#include <stdbool.h>
#include <stdlib.h>

#include "core/dtype.h"

typedef struct {
    char *data;
    int64_t row_stride, col_stride; /* bytes; may be zero or negative */
    npar_dtype dtype;
} npar_matrix;

/* The part of a matrix that starts at an element. */
static inline npar_matrix npar_from_element(npar_matrix matrix, int64_t row, int64_t col) {
    matrix.data += row * matrix.row_stride + col * matrix.col_stride;
    return matrix;
}

/* Whether neighbours in memory are in the same column rather than the same row. */
static inline bool npar_is_column_major(npar_matrix matrix) {
    return matrix.row_stride != 0 && llabs(matrix.row_stride) < llabs(matrix.col_stride);
}

/* Factors for the blocks of a quantized matrix. Element (r, c) of that matrix takes the factor at
 * ((row + r) / block_rows, (col + c) / block_cols). Factors of NPAR_RAW8 are powers of two, in E8M0. */
typedef struct {
    npar_matrix factors;
    int64_t block_rows, block_cols, row, col;
} npar_scale;

/* The types are equal, or both floating point. `stream` asks for stores that bypass the cache. */
void npar_matrix_copy(const npar_matrix *dst, const npar_matrix *src, int64_t rows, int64_t cols,
                      bool stream);

/* dst = float32(src) * float32(factor), rounded to the type of dst. */
void npar_matrix_dequantize(const npar_matrix *dst, const npar_matrix *src, int64_t rows, int64_t cols,
                            const npar_scale *scale);

/* The share of a tensor's fingerprint held by `src`, whose element (r, c) has the row-major position
 * `first + r * pitch + c` in that tensor. */
uint64_t npar_matrix_fingerprint(const npar_matrix *src, int64_t rows, int64_t cols, uint64_t first,
                                 uint64_t pitch);

#endif
