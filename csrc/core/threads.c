#include "core/threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/sys.h"

static atomic_int requested, quota;

static long usable_cpus(void) {
#ifdef __linux__
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}

int npar_thread_count(void) {
    long count = requested;
    if (count <= 0) {
        const char *variable = getenv("OMP_NUM_THREADS");
        long limit = variable ? strtol(variable, NULL, 10) : 0;
        count = usable_cpus();
        if (limit > 0 && limit < count) count = limit;
        if (quota > 0 && quota < count) count = quota;
    }
    return count < 1 ? 1 : count > NPAR_MAX_THREADS ? NPAR_MAX_THREADS : (int)count;
}

void npar_set_thread_count(int count) { requested = count; }

void npar_set_cpu_quota(int count) { quota = count; }

typedef struct {
    void (*work)(void *arg, int worker);
    void *arg;
    int index;
    pthread_t thread;
} worker;

static void *run_worker(void *arg) {
    const worker *self = arg;
    self->work(self->arg, self->index);
    return NULL;
}

/* Starts workers 1, 2, ... until one fails, and returns the index of the first that is not running. */
static int start_workers(worker *workers, int count, void (*work)(void *arg, int worker), void *arg) {
    int next = 1;
    for (; next < count && next < NPAR_MAX_THREADS; next++) {
        workers[next] = (worker){.work = work, .arg = arg, .index = next};
        if (npar_sys_thread(&workers[next].thread, run_worker, &workers[next]) != 0) break;
    }
    return next;
}

void npar_run_threads(int count, void (*work)(void *arg, int worker), void *arg) {
    worker workers[NPAR_MAX_THREADS];
    int started = start_workers(workers, count, work, arg);
    if (count > 0) work(arg, 0);
    for (int index = started; index < count; index++) work(arg, index);
    for (int index = 1; index < started; index++) pthread_join(workers[index].thread, NULL);
}
