/* The instruction set that the kernels use, chosen once per process. */
#ifndef NPAR_CPU_H
#define NPAR_CPU_H

#include <stdbool.h>

#define NPAR_ISA_VARIABLE "NEURONPAR_ISA"

typedef enum {
    NPAR_CPU_PORTABLE,
    NPAR_CPU_AVX2,   /* with F16C and PCLMULQDQ */
    NPAR_CPU_AVX512, /* F, BW, DQ and VL, and all of the above; not VPCLMULQDQ */
    NPAR_CPU_NEON,
    NPAR_CPU_COUNT
} npar_cpu;

/* The level named by NEURONPAR_ISA or, without one, the best that this CPU and OS support. */
npar_cpu npar_cpu_level(void);

/* False if NEURONPAR_ISA names no level that is available; the level is then the portable one. */
bool npar_cpu_request_is_valid(void);

bool npar_cpu_available(npar_cpu level);
const char *npar_cpu_name(npar_cpu level);

/* Lets tests and benchmarks reach every level in one process. False if `level` is not available. */
bool npar_cpu_use(npar_cpu level);

#endif
