#include "core/lowrank.h"

enum { TILE_ROWS = 16, TILE_COLS = 256 };

void npar_matrix_add_product(const npar_matrix *dst, const npar_matrix *src, int64_t rows, int64_t cols,
                             npar_product_of product) {
    const npar_kernels *kernels = npar_active_kernels();
    _Alignas(NPAR_LINE_BYTES) float values[TILE_ROWS * TILE_COLS];
    const npar_matrix tile = {(char *)values, TILE_COLS * sizeof(float), sizeof(float), NPAR_F32};
    for (int64_t row = 0; row < rows; row += TILE_ROWS) {
        for (int64_t col = 0; col < cols; col += TILE_COLS) {
            int64_t height = npar_min(TILE_ROWS, rows - row), width = npar_min(TILE_COLS, cols - col);
            npar_matrix from = npar_from_element(*src, row, col), to = npar_from_element(*dst, row, col);
            npar_product_of part = product;
            part.left += row * part.left_pitch;
            part.right += col;
            npar_matrix_copy(&tile, &from, height, width, false);
            kernels->add_product(values, TILE_COLS, height, width, part);
            npar_matrix_copy(&to, &tile, height, width, false);
        }
    }
}
