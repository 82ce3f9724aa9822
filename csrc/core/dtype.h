/* Element types. The numbers are shared with neuronpar/dtypes.py. */
#ifndef NPAR_DTYPE_H
#define NPAR_DTYPE_H

#include <stdint.h>

typedef enum {
    /* Moved but never converted: integers, booleans, complex numbers. */
    NPAR_RAW8,
    NPAR_RAW16,
    NPAR_RAW32,
    NPAR_RAW64,
    NPAR_RAW128,
    /* Any of these converts to any other. */
    NPAR_F64,
    NPAR_F32,
    NPAR_BF16,
    NPAR_F16,
    NPAR_F8_E4M3FN,
    NPAR_F8_E5M2,
    NPAR_DTYPE_COUNT
} npar_dtype;

static inline int64_t npar_dtype_size(npar_dtype dtype) {
    static const uint8_t sizes[NPAR_DTYPE_COUNT] = {1, 2, 4, 8, 16, 8, 4, 2, 2, 1, 1};
    return sizes[dtype];
}

#endif
