/* Adding a low-rank product to a matrix, as merging a LoRA adapter does. */
#ifndef NPAR_LOWRANK_H
#define NPAR_LOWRANK_H

#include "core/kernels.h"
#include "core/matrix.h"

/* dst = float32(src) + (left @ right) * scale, rounded once to the type of dst. Both are floating point, and
 * they do not overlap. An element's bits depend neither on the CPU nor on the box that it is computed in. */
void npar_matrix_add_product(const npar_matrix *dst, const npar_matrix *src, int64_t rows, int64_t cols,
                             npar_product_of product);

#endif
