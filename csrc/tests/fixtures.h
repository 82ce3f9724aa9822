/* What the kernels' tests share: checks, noise, and buffers between unreadable pages. */
#ifndef NPAR_FIXTURES_H
#define NPAR_FIXTURES_H

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/cpu.h"
#include "core/dtype.h"

#define REQUIRE(condition)                                                                                   \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            fprintf(stderr, "%s:%d: on %s: %s\n", __FILE__, __LINE__, npar_cpu_name(npar_cpu_level()),       \
                    #condition);                                                                             \
            exit(1);                                                                                         \
        }                                                                                                    \
    } while (0)

static inline uint64_t noise(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state ^ state >> 29;
}

static inline int64_t below(int64_t limit) { return (int64_t)((noise() >> 16) % (uint64_t)limit); }

typedef struct {
    char *start, *end;
} arena;

/* Memory full of noise, with an unreadable page on each side. It is never freed. */
static inline arena guarded(size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    bytes = (bytes + page - 1) / page * page;
    char *all = mmap(NULL, bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(all != MAP_FAILED && mprotect(all + page, bytes, PROT_READ | PROT_WRITE) == 0);
    uint64_t *words = (void *)(all + page);
    for (size_t i = 0; i < bytes / sizeof *words; i++) words[i] = noise();
    return (arena){all + page, all + page + bytes};
}

#endif
