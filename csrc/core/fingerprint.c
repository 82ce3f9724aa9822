/* The fingerprint, as docs/fingerprint.md specifies it: the sum over a tensor's words of a value for the word
 * times a key for its position. That key is the product of one for the block and one for the slot in the
 * block, so the inner loop is a dot product with a fixed table. */
#include "core/matrix.h"

#include <pthread.h>

#include "core/kernels.h"

enum {
    TILE_BYTES = 16384,
    TILE_ROWS = 64,
    WORD_BIAS = 32769, /* brings a signed word into 1..65536, so that none counts as nothing */
    SLOT_KEY_SHIFT = 17,
};

static npar_block_keys table;
static pthread_once_t table_once = PTHREAD_ONCE_INIT;

/* Output `index` of SplitMix64 from seed 0. Keys are made odd, so that multiplying by one loses nothing. */
static uint64_t splitmix(uint64_t index) {
    uint64_t bits = (index + 1) * 0x9E3779B97F4A7C15u;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return bits ^ bits >> 31;
}

static void fill_table(void) {
    for (int slot = 0; slot < NPAR_BLOCK_WORDS; slot++) {
        uint64_t rest = table.keys[slot] = splitmix((uint64_t)slot) >> SLOT_KEY_SHIFT | 1;
        table.sum_before[slot + 1] = table.sum_before[slot] + rest;
        for (int place = 0; place < NPAR_KEY_DIGITS; place++) {
            table.digits[place][slot] = (int16_t)rest;
            rest = (rest + 0x8000) >> 16;
        }
    }
}

/* The share of `count` adjacent elements, the first of them at `position`. */
static uint64_t run_share(const npar_kernels *kernels, const char *src, int64_t size, int64_t count,
                          uint64_t position) {
    int64_t word_size = npar_min(size, 2), words_per_element = size == 1 ? 1 : size / 2;
    uint64_t word = position * (uint64_t)words_per_element, sum = 0;
    for (int64_t left = count * words_per_element; left > 0;) {
        int64_t slot = (int64_t)(word % NPAR_BLOCK_WORDS), length = npar_min(left, NPAR_BLOCK_WORDS - slot);
        uint64_t bias = WORD_BIAS * (table.sum_before[slot + length] - table.sum_before[slot]);
        uint64_t block_key = splitmix(NPAR_BLOCK_WORDS + word / NPAR_BLOCK_WORDS) | 1;
        sum += block_key * (kernels->weigh(src, length, word_size, &table, slot) + bias);
        src += length * word_size;
        word += (uint64_t)length;
        left -= length;
    }
    return sum;
}

static uint64_t dense_share(const npar_matrix *src, int64_t rows, int64_t cols, uint64_t first,
                            uint64_t pitch) {
    const npar_kernels *kernels = npar_active_kernels();
    int64_t size = npar_dtype_size(src->dtype);
    if (pitch == (uint64_t)cols && src->row_stride == cols * size)
        return run_share(kernels, src->data, size, rows * cols, first);
    uint64_t sum = 0;
    for (int64_t row = 0; row < rows; row++)
        sum +=
            run_share(kernels, src->data + row * src->row_stride, size, cols, first + (uint64_t)row * pitch);
    return sum;
}

uint64_t npar_matrix_fingerprint(const npar_matrix *src, int64_t rows, int64_t cols, uint64_t first,
                                 uint64_t pitch) {
    if (rows <= 0 || cols <= 0) return 0;
    pthread_once(&table_once, fill_table);
    int64_t size = npar_dtype_size(src->dtype);
    if (src->col_stride == size) return dense_share(src, rows, cols, first, pitch);

    _Alignas(64) char gathered[TILE_BYTES];
    int64_t tile_cols = npar_min(cols, TILE_BYTES / size / npar_min(rows, TILE_ROWS));
    int64_t tile_rows = TILE_BYTES / size / tile_cols;
    npar_matrix tile = {gathered, tile_cols * size, size, src->dtype}, part = *src;
    uint64_t sum = 0;
    for (int64_t row = 0; row < rows; row += tile_rows) {
        for (int64_t col = 0; col < cols; col += tile_cols) {
            int64_t height = npar_min(tile_rows, rows - row), width = npar_min(tile_cols, cols - col);
            part.data = src->data + row * src->row_stride + col * src->col_stride;
            npar_matrix_copy(&tile, &part, height, width, false);
            sum += dense_share(&tile, height, width, first + (uint64_t)row * pitch + (uint64_t)col, pitch);
        }
    }
    return sum;
}
