/* The types in which kernels_<isa>.c and vector_kernels.h talk. The includer defines VECTOR_BYTES, and TARGET
 * as the attribute that enables its instructions. */
#ifndef NPAR_VECTOR_TYPES_H
#define NPAR_VECTOR_TYPES_H

#include "core/kernels.h"

#define VECTOR_INLINE NPAR_INLINE TARGET

enum { LANES = VECTOR_BYTES / 4 };

typedef uint32_t vu32 __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi32 __attribute__((vector_size(VECTOR_BYTES)));
typedef float vf32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vu16 __attribute__((vector_size(VECTOR_BYTES / 2))); /* as many lanes, half as wide */

#endif
