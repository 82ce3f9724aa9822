/* Runs a plan on several threads, of which the caller is one. None outlives the call. */
#ifndef NPAR_RUN_H
#define NPAR_RUN_H

#include "core/measure.h"
#include "core/plan.h"

/* What the program around the engine does for it. Returning false stops the run. */
typedef struct {
    void *context;
    /* On any thread, concurrently: fills `data` from a store of kind NPAR_IN_HOST. */
    bool (*read)(void *context, int64_t store, int64_t offset, char *data, int64_t size);
    /* On any thread, in order for each file: takes the next bytes of a file that has no path. */
    bool (*write)(void *context, int64_t file, const char *data, int64_t size, bool last);
    /* On the calling thread, about 20 times a second and at the end. `finished` lists the files that have
     * become whole, and durable if the run flushes, since the last call. */
    bool (*poll)(void *context, int64_t done, const int64_t *finished, int64_t count);
} npar_host;

typedef struct {
    const char *path; /* null if the host writes it */
    const char *frame;
} npar_destination;

/* What a run learned about one logical tensor. */
typedef struct {
    uint64_t value; /* its fingerprint, how many elements differ, or nonzero if a cast overflowed */
    int64_t position, ours, theirs; /* of the first difference: its row-major index and stored tensors */
} npar_finding;

typedef struct {
    char *const *places;                  /* per store, its address or its path */
    const npar_destination *destinations; /* per file */
    npar_host host;
    int64_t threads;
    int64_t window;     /* bytes that a thread may use for reading, besides the plan's buffer */
    int64_t open_reads; /* files that a thread may keep open for reading */
    bool flush;
    bool uncached; /* leave as little as possible in the page cache */

    npar_finding *findings; /* out: per tensor, zeroed by the caller */
    /* Out, unless null: per tensor, zeroed by the caller. A comparison of floating-point tensors then
     * measures what differs, and in place of a fingerprint the values are measured and those amiss are
     * counted. */
    npar_measures *measures;
    const npar_tolerance *tolerance;   /* with `measures`: what counts as a difference, if not any bit */
    bool *checked;                     /* out, unless null: per checksum, whether all its range was read */
    bool *opened;                      /* out, unless null: per store, set for each file that was read */
    int64_t bytes_read, bytes_written; /* out */
} npar_run;

/* At most twice the job's `open_files` are open for writing. After a failure, files that were not reported
 * as finished, and targets in memory, may be partly written. */
npar_result npar_plan_run(const npar_plan *plan, npar_run *run);

#endif
