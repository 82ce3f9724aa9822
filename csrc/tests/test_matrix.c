/* Every table of kernels against one-element-at-a-time references. */
#include "core/kernels.h"
#include "core/lowrank.h"
#include "tests/fixtures.h"

enum { ARENA_BYTES = 1 << 21, MARGIN = 64, ROUNDS = 700, PATTERNS = 1 << 16 };

static arena sources, targets, expectations;

static char *element(npar_matrix matrix, int64_t row, int64_t col) {
    return matrix.data + row * matrix.row_stride + col * matrix.col_stride;
}

static npar_dtype any_float(void) { return (npar_dtype)(NPAR_F64 + below(NPAR_DTYPE_COUNT - NPAR_F64)); }

typedef struct {
    npar_matrix matrix;
    char *first, *end; /* the bytes that it spans */
} placed;

/* A matrix of random strides that touches one of the arena's unreadable pages, or is misaligned near one. */
static placed place(arena memory, npar_dtype dtype, int64_t rows, int64_t cols, bool may_repeat) {
    static const int64_t steps[] = {1, 1, 1, 1, 2, 2, -1, 3, 0};
    int64_t size = npar_dtype_size(dtype), extents[2] = {rows, cols}, strides[2], inner = below(3) != 0;
    strides[inner] = size * steps[below(8 + may_repeat)];
    int64_t line = (strides[inner] ? llabs(strides[inner]) : size) * extents[inner];
    int64_t gaps[] = {0, 0, 1, size, -line & 63};
    strides[!inner] = (line + gaps[below(5)]) * steps[below(2) ? 0 : 6 + 2 * (may_repeat && below(2))];

    int64_t before = 0, span = size;
    for (int axis = 0; axis < 2; axis++) {
        span += llabs(strides[axis]) * (extents[axis] - 1);
        if (strides[axis] < 0) before -= strides[axis] * (extents[axis] - 1);
    }
    REQUIRE(span + MARGIN <= ARENA_BYTES);
    char *first = below(2) ? memory.end - span : memory.start + below(2) * below(MARGIN);
    return (placed){{first + before, strides[0], strides[1], dtype}, first, first + span};
}

static void pick_shape(int round, int64_t *rows, int64_t *cols) {
    bool is_long = round % 25 == 0, is_square = round % 25 == 1;
    *rows = 1 + below(is_long ? 3 : is_square ? 150 : 35);
    *cols = is_long ? 4000 + below(5000) : 1 + round % 140 + is_square * 70;
}

/* Runs a copy or, with a scale, a dequantization, and compares every byte near the destination. */
static void check_transfer(int64_t rows, int64_t cols, npar_dtype to, npar_dtype from,
                           const npar_scale *scale) {
    npar_matrix src = place(sources, from, rows, cols, true).matrix;
    placed dst = place(targets, to, rows, cols, false);
    char *first = dst.first - npar_min(MARGIN, dst.first - targets.start);
    size_t bytes = (size_t)(dst.end + npar_min(MARGIN, targets.end - dst.end) - first);
    memcpy(expectations.start, first, bytes);
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t col = 0; col < cols; col++) {
            char *expected = expectations.start + (element(dst.matrix, row, col) - first);
            if (to == from && !scale) {
                memcpy(expected, element(src, row, col), (size_t)npar_dtype_size(to));
                continue;
            }
            float value = npar_load_float(element(src, row, col), from);
            if (scale) {
                const char *factor = element(scale->factors, (scale->row + row) / scale->block_rows,
                                             (scale->col + col) / scale->block_cols);
                value = npar_product(value, npar_load_float(factor, scale->factors.dtype));
            }
            npar_store_float(expected, to, value);
        }
    }
    if (scale)
        npar_matrix_dequantize(&dst.matrix, &src, rows, cols, scale);
    else
        npar_matrix_copy(&dst.matrix, &src, rows, cols, below(2));
    REQUIRE(memcmp(expectations.start, first, bytes) == 0);
}

static void check_dequantize(int64_t rows, int64_t cols) {
    npar_scale scale = {.block_rows = 1 + below(40),
                        .block_cols = 1 + below(below(4) ? 130 : 3),
                        .row = below(3),
                        .col = below(200)};
    scale.factors = place(sources, any_float(), (scale.row + rows - 1) / scale.block_rows + 1,
                          (scale.col + cols - 1) / scale.block_cols + 1, true)
                        .matrix;
    check_transfer(rows, cols, any_float(), any_float(), &scale);
}

/* Small whole numbers and a power of two make every sum exact, in whatever order it is taken. */
static void check_product(int64_t rows, int64_t cols) {
    int64_t rank = below(20), spare = below(3);
    float *left = malloc(sizeof(float) * (size_t)(rows * (rank + spare) + 1));
    float *right = malloc(sizeof(float) * (size_t)(rank * (cols + spare) + 1));
    REQUIRE(left && right);
    for (int64_t i = 0; i < rows * (rank + spare); i++) left[i] = (float)(below(9) - 4);
    for (int64_t i = 0; i < rank * (cols + spare); i++) right[i] = (float)(below(9) - 4);
    npar_matrix src = place(sources, any_float(), rows, cols, true).matrix;
    npar_matrix dst = place(targets, any_float(), rows, cols, false).matrix;
    npar_matrix_add_product(&dst, &src, rows, cols,
                            (npar_product_of){left, right, rank + spare, cols + spare, rank, 0.25f});
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t col = 0; col < cols; col++) {
            float sum = 0, value = npar_load_float(element(src, row, col), src.dtype);
            for (int64_t k = rank - 1; k >= 0; k--)
                sum += left[row * (rank + spare) + k] * right[k * (cols + spare) + col];
            char expected[8];
            npar_store_float(expected, dst.dtype, value + sum / 4);
            REQUIRE(value != value ||
                    memcmp(expected, element(dst, row, col), (size_t)npar_dtype_size(dst.dtype)) == 0);
        }
    }
    free(left);
    free(right);
}

static uint64_t splitmix(uint64_t index) {
    uint64_t z = (index + 1) * 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

static void check_fingerprint(int64_t rows, int64_t cols) {
    npar_matrix src = place(sources, (npar_dtype)below(NPAR_DTYPE_COUNT), rows, cols, true).matrix;
    uint64_t first = noise() >> 20, pitch = (uint64_t)(cols + below(2) * below(5000)), expected = 0;
    int64_t size = npar_dtype_size(src.dtype), words = (size + 1) / 2;
    for (int64_t i = 0; i < rows * cols * words; i++) {
        int64_t row = i / words / cols, col = i / words % cols;
        const uint8_t *at = (uint8_t *)element(src, row, col) + 2 * (i % words);
        int64_t word = size == 1 ? at[0] : at[0] + 256 * (int8_t)at[1];
        uint64_t position =
            (first + (uint64_t)row * pitch + (uint64_t)col) * (uint64_t)words + (uint64_t)(i % words);
        expected += (uint64_t)(word + 32769) * (splitmix(position % 2048) >> 17 | 1) *
                    (splitmix(2048 + position / 2048) | 1);
    }
    REQUIRE(npar_matrix_fingerprint(&src, rows, cols, first, pitch) == expected);
}

/* Casts every 8- and 16-bit pattern, and wide values with every upper half, most of them on a rounding tie.
 * The Python tests compare such results with torch's; the digest holds every other CPU to the same bits. */
static void check_all_patterns(void) {
    uint64_t digest = 0;
    for (npar_dtype from = NPAR_F64; from < NPAR_DTYPE_COUNT; from++) {
        int64_t size = npar_dtype_size(from), count = size == 1 ? 256 : PATTERNS;
        for (uint64_t i = 0; i < (uint64_t)count; i++) {
            uint64_t lower = splitmix(i) >> 16 & ~(uint64_t)0 << (i % 3 ? 44 : 0);
            uint64_t pattern = size == 1 ? i : (i << 48 | lower) >> (64 - 8 * size);
            memcpy(expectations.start + i * (uint64_t)size, &pattern, (size_t)size);
        }
        for (npar_dtype to = NPAR_F64; to < NPAR_DTYPE_COUNT; to++) {
            npar_matrix src = {expectations.start, 0, size, from},
                        dst = {targets.start, 0, npar_dtype_size(to), to};
            npar_matrix_copy(&dst, &src, 1, count, false);
            digest = splitmix(digest + npar_matrix_fingerprint(&dst, 1, count, 0, 0));
        }
    }
    REQUIRE(digest == 0x1E6F92BEF859F37Au);
}

int main(void) {
    sources = guarded(ARENA_BYTES);
    targets = guarded(ARENA_BYTES);
    expectations = guarded(ARENA_BYTES + 2 * MARGIN);
    for (npar_cpu level = 0; level < NPAR_CPU_COUNT; level++) {
        if (!npar_cpu_use(level)) continue;
        for (int round = 0; round < ROUNDS; round++) {
            int64_t rows = 0, cols = 0;
            npar_dtype raw = (npar_dtype)below(NPAR_F64);
            pick_shape(round, &rows, &cols);
            check_transfer(rows, cols, raw, raw, NULL);
            check_transfer(rows, cols, any_float(), any_float(), NULL);
            if (round % 2) continue;
            check_dequantize(rows, cols);
            check_fingerprint(rows, cols);
            if (round % 8 == 0) check_product(rows, cols);
        }
        check_all_patterns();
        printf("matrix kernels: %s passed\n", npar_cpu_name(level));
    }
    return 0;
}
