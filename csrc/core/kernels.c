#include "core/kernels.h"

#include "core/cpu.h"

const npar_kernels *npar_active_kernels(void) {
    switch (npar_cpu_level()) {
#if defined(__x86_64__)
    case NPAR_CPU_AVX512:
        return &npar_kernels_avx512;
    case NPAR_CPU_AVX2:
        return &npar_kernels_avx2;
#elif defined(__aarch64__)
    case NPAR_CPU_NEON:
        return &npar_kernels_neon;
#endif
    default:
        return &npar_kernels_portable;
    }
}
