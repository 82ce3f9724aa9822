/* Fork-join work on a pool of threads, which end after a tenth of a second with none. A forked child starts
 * with an empty pool. */
#ifndef NPAR_THREADS_H
#define NPAR_THREADS_H

enum { NPAR_MAX_THREADS = 256 };

/* The count last set. By default, the CPUs that the calling thread may run on, or OMP_NUM_THREADS or
 * the quota if that is less. Always between 1 and NPAR_MAX_THREADS. */
int npar_thread_count(void);

/* Zero restores the default. */
void npar_set_thread_count(int count);

/* How many CPUs' worth of time the process is granted, or zero if there is no limit. */
void npar_set_cpu_quota(int count);

/* Calls work(arg, i) once for each i in [0, count) and returns when all have returned. The caller is
 * worker 0; the others run with signals blocked. After its own share, the caller does any that no thread has
 * begun, and while another caller has the pool it does all, so no worker may wait for another to begin. */
void npar_run_threads(int count, void (*work)(void *arg, int worker), void *arg);

#endif
