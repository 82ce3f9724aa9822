/* The state of a run, shared by the files that implement it. A function that returns false has recorded why
 * with npar_fail, or found the run stopped. */
#ifndef NPAR_RUNNER_H
#define NPAR_RUNNER_H

#include <stdatomic.h>

#include "core/matrix.h"
#include "core/run.h"

/* How much of a checksum's range has been read. */
typedef struct {
    npar_list claimed; /* disjoint intervals, in order */
    int64_t summed;
    uint32_t crc;
} npar_ledger;

typedef struct {
    int fd;                  /* or -1 */
    int64_t issued;          /* the stream position up to which tiles have been handed out */
    _Atomic int64_t written; /* and up to which they are written: the tile that starts here has its turn */
    int64_t tiles;           /* handed out and not yet retired */
    bool all_issued;
    /* Used in a turn. Once writes overlap, a tile passes the turn on before it is written. */
    int64_t slow_writes;
    bool overlaps;
} npar_output;

typedef struct {
    int64_t tile; /* the next to hand out */
    int64_t next; /* the next task that has tiles left */
} npar_pending;

typedef struct {
    const npar_plan *plan;
    const npar_job *job;
    npar_run *run;

    atomic_bool stopped, cancelled; /* the second if by the host, which does not want to wait for flushes */
    atomic_bool slow;               /* reads of local files take as long as a network's */
    _Atomic int64_t done, bytes_written;
    _Atomic uint32_t *crcs; /* per slot */
    bool *needs_crc;        /* per slot */

    pthread_mutex_t
        lock; /* guards everything below, the findings, and the outputs but for `fd` and `written` */
    pthread_cond_t changed, flushable;
    npar_result result;
    npar_ledger *ledgers;                                /* per checksum */
    npar_output *outputs;                                /* per file */
    npar_pending *pending;                               /* per task */
    int64_t oldest;                                      /* task that has tiles left */
    int64_t open;                                        /* outputs begun and not closed */
    int64_t working, flushing;                           /* threads */
    int64_t *unflushed, unflushed_first, unflushed_stop; /* a queue of whole files */
    int64_t *finished, finished_count;
} npar_runner;

typedef struct {
    int64_t store, used;
    int fd;
    int64_t low, high, disk_reads; /* the stretch that is being read, and npar_sys_disk_reads before it */
} npar_open_store;

typedef struct {
    npar_runner *runner;
    pthread_t thread;
    bool caller;
    int64_t polled, reported; /* the caller's: when, and how many finished files */
    char *buffer, *window, *factors;
    int64_t factors_size, bytes_read;
    npar_list wants, pairs;
    npar_open_store *stores; /* `open_reads` of them */
    int64_t store_count, store_uses, last_store;
} npar_worker;

/* run.c */
bool npar_fail(npar_runner *runner, npar_code code, int64_t index, int error);
/* Whether the run is to go on. On the calling thread, this is where the host is polled. */
bool npar_proceed(npar_worker *worker);
/* With the lock held, waits for `changed`, or for the caller's next poll. */
void npar_wait(npar_worker *worker);

/* tile.c */
bool npar_tile_run(npar_worker *worker, const npar_task *task, int64_t tile);

/* fetch.c: `dst` is to receive `box` of `rect` by the time the next npar_fetch returns. */
bool npar_want(npar_worker *worker, const npar_rect *rect, npar_box box, npar_matrix dst);
bool npar_fetch(npar_worker *worker);

/* input.c */
bool npar_input_read(npar_worker *worker, int64_t store, int64_t offset, char *data, int64_t size);
/* Counts bytes read from the store of a stored tensor towards its checksum, if it has one. */
bool npar_input_verify(npar_worker *worker, int64_t stored, int64_t offset, const char *data, int64_t size);
void npar_input_close(npar_worker *worker);

/* output.c: completes the stream's [low, high), whose slots are in `data`, and appends it in its turn. */
bool npar_output_append(npar_worker *worker, int64_t file, int64_t low, int64_t high, char *data);
/* Closes a whole file, or queues it for a flusher. */
void npar_output_finish(npar_runner *runner, int64_t file);
void *npar_output_flusher(void *runner);

/* elements.c */
/* Copies, casts or, given a scale, dequantizes. Returns whether a finite value became infinite or NaN. */
bool npar_transfer(npar_matrix dst, npar_matrix src, int64_t rows, int64_t cols, const npar_scale *scale,
                   bool stream);
/* Counts the elements whose bytes differ, and gives the box of the first. Rows are contiguous. */
int64_t npar_count_differences(npar_matrix a, npar_matrix b, npar_box box, npar_box *first);

/* The elements of `grid`, given that `data` holds its store's bytes from `offset` on. */
static inline npar_matrix npar_grid_matrix(npar_grid grid, char *data, int64_t offset, npar_dtype dtype) {
    return (npar_matrix){data + (grid.start - offset), grid.row_stride, grid.col_stride, dtype};
}

static inline npar_matrix npar_memory_matrix(const npar_runner *runner, const npar_rect *rect, npar_box box) {
    const npar_job *job = runner->job;
    char *address = runner->run->places[job->stored.at[rect->stored].store];
    return npar_grid_matrix(npar_rect_grid(job, rect, box), address, 0, npar_rect_dtype(job, rect));
}

#endif
