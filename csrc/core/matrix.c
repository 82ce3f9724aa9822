/* Chooses the inner loops for a pair of matrices. Rows of adjacent elements go straight to a kernel; any
 * other side is staged through a tile that stays in the L1 cache. */
#include "core/matrix.h"

#include "core/kernels.h"

enum {
    TILE_BYTES = 16384,
    LEAST_STREAMED_BYTES = 128,
    TRANSPOSED_RUN_BYTES = 256, /* of each source column, per tile */
    SHORT_ROW = 8,              /* elements: below this, looping over rows is what takes the time */
    STREAMED_ROWS = 64,
    FACTOR_COLS = 4096,
};

static int64_t size_of(npar_matrix matrix) { return npar_dtype_size(matrix.dtype); }
static bool has_dense_rows(npar_matrix matrix) { return matrix.col_stride == size_of(matrix); }
static bool has_dense_cols(npar_matrix matrix) { return matrix.row_stride == size_of(matrix); }

static npar_matrix flipped(npar_matrix matrix) {
    return (npar_matrix){matrix.data, matrix.col_stride, matrix.row_stride, matrix.dtype};
}

static npar_matrix dense(char *data, int64_t cols, npar_dtype dtype) {
    return (npar_matrix){data, cols * npar_dtype_size(dtype), npar_dtype_size(dtype), dtype};
}

static npar_rows rows_of(npar_matrix dst, npar_matrix src, int64_t rows, int64_t cols) {
    return (npar_rows){dst.data, src.data, dst.row_stride, src.row_stride, rows, cols};
}

NPAR_INLINE void run_kernel(const npar_kernels *kernels, npar_matrix dst, npar_matrix src, int64_t rows,
                            int64_t cols, const float *factors, bool stream) {
    if (cols == 0) return;
    if (factors || dst.dtype != src.dtype)
        kernels->cast(rows_of(dst, src, rows, cols), dst.dtype, src.dtype, factors, stream);
    else
        kernels->move(rows_of(dst, src, rows, cols * size_of(src)), stream);
}

/* Streams the whole cache lines of rows that all start at the same place in a line. The ends take ordinary
 * stores, because a line that is streamed in part is written to memory in several slow pieces. */
static void stream_rows(const npar_kernels *kernels, npar_matrix dst, npar_matrix src, int64_t rows,
                        int64_t cols) {
    int64_t head = (int64_t)(-(uintptr_t)dst.data % NPAR_LINE_BYTES) / size_of(dst);
    int64_t tail = (cols - head) % (NPAR_LINE_BYTES / size_of(dst)), end = cols - tail;
    run_kernel(kernels, npar_from_element(dst, 0, head), npar_from_element(src, 0, head), rows, end - head,
               NULL, true);
    run_kernel(kernels, dst, src, rows, head, NULL, false);
    run_kernel(kernels, npar_from_element(dst, 0, end), npar_from_element(src, 0, end), rows, tail, NULL,
               false);
}

/* Both sides have dense rows. */
NPAR_INLINE void convert(const npar_kernels *kernels, npar_matrix dst, npar_matrix src, int64_t rows,
                         int64_t cols, const float *factors, bool stream) {
    if (!factors && dst.row_stride == cols * size_of(dst) && src.row_stride == cols * size_of(src)) {
        cols *= rows;
        rows = 1;
    }
    bool aligned = (((uintptr_t)dst.data | (uintptr_t)dst.row_stride) & (uintptr_t)(size_of(dst) - 1)) == 0;
    if (!stream || !aligned || cols * size_of(dst) < LEAST_STREAMED_BYTES) {
        run_kernel(kernels, dst, src, rows, cols, factors, false);
        return;
    }
    int64_t group = dst.row_stride % NPAR_LINE_BYTES == 0 ? STREAMED_ROWS : 1;
    for (int64_t row = 0; row < rows; row += group)
        stream_rows(kernels, npar_from_element(dst, row, 0), npar_from_element(src, row, 0),
                    npar_min(group, rows - row), cols);
}

/* The types are equal. */
static void rearrange(const npar_kernels *kernels, npar_matrix dst, npar_matrix src, int64_t rows,
                      int64_t cols) {
    if (has_dense_rows(dst) && has_dense_cols(src))
        kernels->transpose(rows_of(dst, flipped(src), cols, rows), size_of(src));
    else if (has_dense_cols(dst) && has_dense_rows(src))
        kernels->transpose(rows_of(flipped(dst), src, rows, cols), size_of(src));
    else
        kernels->stride(rows_of(dst, src, rows, cols), dst.col_stride, src.col_stride, size_of(src));
}

__attribute__((noinline)) static void convert_by_tiles(const npar_kernels *kernels, npar_matrix dst,
                                                       npar_matrix src, int64_t rows, int64_t cols,
                                                       const float *factors, bool stream) {
    _Alignas(NPAR_LINE_BYTES) char gathered[TILE_BYTES], converted[TILE_BYTES];
    int64_t widest = size_of(dst) > size_of(src) ? size_of(dst) : size_of(src);
    int64_t capacity = TILE_BYTES / (has_dense_rows(dst) ? size_of(src) : widest);
    int64_t least_rows =
        npar_is_column_major(src) || npar_is_column_major(dst) ? TRANSPOSED_RUN_BYTES / size_of(src) : 1;
    int64_t tile_cols = npar_min(cols, capacity / least_rows), tile_rows = capacity / tile_cols;

    for (int64_t col = 0, width = 0; col < cols; col += width) {
        width = npar_min(tile_cols, cols - col);
        /* End on a cache line, so that the following tiles stream whole lines. */
        if (stream && has_dense_rows(dst) && width < cols - col && width * size_of(dst) > NPAR_LINE_BYTES)
            width -= (int64_t)((uintptr_t)npar_from_element(dst, 0, col + width).data % NPAR_LINE_BYTES) /
                     size_of(dst);
        const float *tile_factors = factors ? factors + col : NULL;
        for (int64_t row = 0; row < rows; row += tile_rows) {
            int64_t height = npar_min(tile_rows, rows - row);
            npar_matrix from = npar_from_element(src, row, col), to = npar_from_element(dst, row, col);
            if (!has_dense_rows(from)) {
                npar_matrix tile = dense(gathered, tile_cols, src.dtype);
                rearrange(kernels, tile, from, height, width);
                from = tile;
            }
            if (has_dense_rows(to)) {
                convert(kernels, to, from, height, width, tile_factors, stream);
            } else {
                npar_matrix tile = dense(converted, tile_cols, dst.dtype);
                convert(kernels, tile, from, height, width, tile_factors, false);
                rearrange(kernels, to, tile, height, width);
            }
        }
    }
}

NPAR_INLINE void transfer(const npar_kernels *kernels, npar_matrix dst, npar_matrix src, int64_t rows,
                          int64_t cols, const float *factors, bool stream) {
    if (has_dense_rows(dst) && has_dense_rows(src))
        convert(kernels, dst, src, rows, cols, factors, stream);
    else if (!factors && dst.dtype == src.dtype && !npar_is_column_major(src) && !npar_is_column_major(dst))
        rearrange(kernels, dst, src, rows, cols);
    else
        convert_by_tiles(kernels, dst, src, rows, cols, factors, stream);
}

/* Whether the inner loop should run down the columns. */
static bool prefers_columns(npar_matrix dst, npar_matrix src, int64_t rows, int64_t cols) {
    if (rows == 1 || cols == 1) return cols == 1;
    if (has_dense_rows(dst) && has_dense_rows(src)) return false;
    if (has_dense_cols(dst) && has_dense_cols(src)) return true;
    if (npar_min(rows, cols) < SHORT_ROW) return cols < rows;
    return npar_is_column_major(dst);
}

void npar_matrix_copy(const npar_matrix *dst, const npar_matrix *src, int64_t rows, int64_t cols,
                      bool stream) {
    if (rows <= 0 || cols <= 0) return;
    const npar_kernels *kernels = npar_active_kernels();
    if (prefers_columns(*dst, *src, rows, cols))
        transfer(kernels, flipped(*dst), flipped(*src), cols, rows, NULL, stream);
    else
        transfer(kernels, *dst, *src, rows, cols, NULL, stream);
    if (stream) kernels->fence();
}

static float load_factor(npar_matrix factor) {
    if (factor.dtype != NPAR_RAW8) return npar_load_float(factor.data, factor.dtype);
    uint32_t exponent = (uint8_t)*factor.data; /* 2**-127 is subnormal, and the last code is NaN */
    return npar_float_of(exponent == 0xFF ? NPAR_F32_NAN : exponent ? exponent << 23 : 1u << 22);
}

/* Adjacent blocks' factors, as floats. */
static void load_factors(const npar_kernels *kernels, float *out, npar_matrix factors, int64_t count) {
    if (factors.dtype != NPAR_RAW8 && has_dense_rows(factors))
        kernels->cast((npar_rows){(char *)out, factors.data, 0, 0, 1, count}, NPAR_F32, factors.dtype, NULL,
                      false);
    else
        for (int64_t i = 0; i < count; i++) out[i] = load_factor(npar_from_element(factors, 0, i));
}

/* One factor for each of `count` columns of `row`, starting at `col`; both count from the scale's origin. */
static void expand_factors(const npar_kernels *kernels, float *out, const npar_scale *scale, int64_t row,
                           int64_t col, int64_t count) {
    int64_t run = scale->block_cols;
    npar_matrix factors = npar_from_element(scale->factors, row / scale->block_rows, col / run);
    if (run == 1) {
        load_factors(kernels, out, factors, count);
        return;
    }
    float values[FACTOR_COLS / 2 + 1];
    int64_t head = npar_min(count, run - col % run), whole = (count - head) / run,
            tail = (count - head) % run;
    load_factors(kernels, values, factors, 1 + whole + (tail > 0));
    kernels->spread(out, values, 1, head);
    kernels->spread(out + head, values + 1, whole, run);
    kernels->spread(out + count - tail, values + 1 + whole, tail > 0, tail);
}

static void dequantize(npar_matrix dst, npar_matrix src, int64_t rows, int64_t cols,
                       const npar_scale *scale) {
    const npar_kernels *kernels = npar_active_kernels();
    _Alignas(NPAR_LINE_BYTES) float factors[FACTOR_COLS + NPAR_SPREAD_SLACK];
    for (int64_t row = 0, height = 0; row < rows; row += height) {
        height = npar_min(rows - row, scale->block_rows - (scale->row + row) % scale->block_rows);
        for (int64_t col = 0; col < cols; col += FACTOR_COLS) {
            int64_t width = npar_min(FACTOR_COLS, cols - col);
            expand_factors(kernels, factors, scale, scale->row + row, scale->col + col, width);
            transfer(kernels, npar_from_element(dst, row, col), npar_from_element(src, row, col), height,
                     width, factors, false);
        }
    }
}

/* A block may have fewer rows than the transposing kernel takes at a time, so tiles are transposed first. */
static void dequantize_transposed(npar_matrix dst, npar_matrix src, int64_t rows, int64_t cols,
                                  const npar_scale *scale) {
    _Alignas(NPAR_LINE_BYTES) char gathered[TILE_BYTES];
    int64_t tile_rows = NPAR_LINE_BYTES / size_of(src), tile_cols = TILE_BYTES / NPAR_LINE_BYTES;
    npar_matrix tile = dense(gathered, tile_cols, src.dtype);
    npar_scale part = *scale;
    for (int64_t row = 0; row < rows; row += tile_rows) {
        for (int64_t col = 0; col < cols; col += tile_cols) {
            int64_t height = npar_min(tile_rows, rows - row), width = npar_min(tile_cols, cols - col);
            part.row = scale->row + row;
            part.col = scale->col + col;
            rearrange(npar_active_kernels(), tile, npar_from_element(src, row, col), height, width);
            dequantize(npar_from_element(dst, row, col), tile, height, width, &part);
        }
    }
}

void npar_matrix_dequantize(const npar_matrix *dst, const npar_matrix *src, int64_t rows, int64_t cols,
                            const npar_scale *scale) {
    if (prefers_columns(*dst, *src, rows, cols)) {
        npar_scale turned = {flipped(scale->factors), scale->block_cols, scale->block_rows, scale->col,
                             scale->row};
        dequantize(flipped(*dst), flipped(*src), cols, rows, &turned);
    } else if (has_dense_cols(*src) && !has_dense_rows(*src)) {
        dequantize_transposed(*dst, *src, rows, cols, scale);
    } else {
        dequantize(*dst, *src, rows, cols, scale);
    }
}
