#include "core/cpu.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

static pthread_once_t once = PTHREAD_ONCE_INIT;
static bool available[NPAR_CPU_COUNT], request_is_valid;
static atomic_int chosen = NPAR_CPU_COUNT;

static void detect(void) {
    available[NPAR_CPU_PORTABLE] = true;
#if defined(__x86_64__)
    /* The built-in also asks whether the OS saves the wide registers. Not every compiler's knows F16C. */
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    __builtin_cpu_init();
    available[NPAR_CPU_AVX2] = __builtin_cpu_supports("avx2") && (ecx & bit_F16C) && (ecx & bit_PCLMUL);
    available[NPAR_CPU_AVX512] = available[NPAR_CPU_AVX2] && __builtin_cpu_supports("avx512f") &&
                                 __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                                 __builtin_cpu_supports("avx512vl");
#elif defined(__aarch64__)
    available[NPAR_CPU_NEON] = true;
#endif
}

static void choose(void) {
    detect();
    const char *request = getenv(NPAR_ISA_VARIABLE);
    int best = NPAR_CPU_PORTABLE;
    for (int level = 0; level < NPAR_CPU_COUNT; level++) {
        if (available[level] && (!request || !*request || strcmp(request, npar_cpu_name(level)) == 0)) {
            best = level;
            request_is_valid = true;
        }
    }
    chosen = best;
}

npar_cpu npar_cpu_level(void) {
    if (chosen == NPAR_CPU_COUNT) pthread_once(&once, choose);
    return (npar_cpu)chosen;
}

bool npar_cpu_request_is_valid(void) {
    pthread_once(&once, choose);
    return request_is_valid;
}

bool npar_cpu_available(npar_cpu level) {
    pthread_once(&once, choose);
    return available[level];
}

const char *npar_cpu_name(npar_cpu level) {
    static const char *const names[NPAR_CPU_COUNT] = {"portable", "avx2", "avx512", "neon"};
    return names[level];
}

bool npar_cpu_use(npar_cpu level) {
    if (!npar_cpu_available(level)) return false;
    chosen = (int)level;
    return true;
}
