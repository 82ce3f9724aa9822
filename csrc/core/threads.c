#include "core/threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>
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

/* Starting a thread takes as long as copying a megabyte, and waking one a tenth of that. So a helper first
 * watches for more work, then sleeps, and at last ends, which leaves an idle process with none. */
enum { WATCH_NANOSECONDS = 200000, SLEEP_NANOSECONDS = 100000000 };

static struct {
    pthread_mutex_t lock; /* for sleeping */
    pthread_cond_t posted;
    atomic_bool taken; /* by a caller, whose job this is until `unfinished` is zero again */
    void (*work)(void *arg, int worker);
    void *arg;
    atomic_int unclaimed, unfinished, helpers, asleep;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .posted = PTHREAD_COND_INITIALIZER};

static void forget_helpers(void) {
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.posted, NULL);
    pool.unclaimed = pool.unfinished = pool.helpers = pool.asleep = 0;
    pool.taken = false;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_helpers); }

static void do_unclaimed(void) {
    for (int index = pool.unclaimed; index > 0; index = pool.unclaimed) {
        if (!atomic_compare_exchange_weak(&pool.unclaimed, &index, index - 1)) continue;
        pool.work(pool.arg, index);
        pool.unfinished--;
    }
}

static bool await_work(void) {
    for (int64_t until = npar_sys_nanoseconds() + WATCH_NANOSECONDS; npar_sys_nanoseconds() < until;)
        if (pool.unclaimed) return true;
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += SLEEP_NANOSECONDS;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_mutex_lock(&pool.lock);
    pool.asleep++;
    bool woken = pool.unclaimed || pthread_cond_timedwait(&pool.posted, &pool.lock, &until) == 0;
    pool.asleep--;
    pthread_mutex_unlock(&pool.lock);
    return woken;
}

static void *help(void *unused) {
    do do_unclaimed();
    while (await_work());
    pool.helpers--;
    return unused;
}

static void call_helpers(int count) {
    if (pool.asleep) {
        pthread_mutex_lock(&pool.lock);
        for (int awake = pool.helpers - pool.asleep; awake < count; awake++)
            pthread_cond_signal(&pool.posted);
        pthread_mutex_unlock(&pool.lock);
    }
    /* Counted once: where threads are slow to start, the first may end before the last has begun. */
    for (int missing = count - pool.helpers; missing > 0; missing--, pool.helpers++) {
        pthread_t thread;
        if (npar_sys_thread(&thread, help, NULL) != 0) return;
        pthread_detach(thread);
    }
}

void npar_run_threads(int count, void (*work)(void *arg, int worker), void *arg) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    if (count < 2 || atomic_exchange(&pool.taken, true)) {
        for (int index = 0; index < count; index++) work(arg, index);
        return;
    }
    pool.work = work;
    pool.arg = arg;
    pool.unfinished = count - 1;
    pool.unclaimed = count - 1;
    call_helpers(count - 1);
    work(arg, 0);
    do_unclaimed();
    for (int64_t patient = npar_sys_nanoseconds() + WATCH_NANOSECONDS; pool.unfinished;)
        if (npar_sys_nanoseconds() > patient) sched_yield();
    pool.taken = false;
}
