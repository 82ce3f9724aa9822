#include "core/kernels.h"

#include "core/cpu.h"

const npar_kernels *npar_active_kernels(void) { return &npar_kernels_portable; }
