/* A plan: a job's moves, and the tiles in which to run them.
 *
 * Every element of every move has a position in one long stream of bytes. For a write, the stream is the
 * files end to end; for other jobs it is the logical tensors. A band is a range of the stream, a task is the
 * bands that want the same source bytes, and tile i of a task is the ith step of each of its bands. */
#ifndef NPAR_PLAN_H
#define NPAR_PLAN_H

#include "core/job.h"
#include "core/sys.h"

enum {
    NPAR_MOST_BANDS = 64, /* of a task */
    NPAR_SLACK = 64       /* bytes on each side of a band's step in a buffer, for elements that straddle it */
};

typedef struct {
    const npar_rect *from; /* null for padding */
    const npar_rect *to;   /* null for a fingerprint */
    npar_grid place;       /* in the stream */
    int64_t reach;         /* the furthest end of this move and those before it */
} npar_move;

typedef struct {
    int64_t file; /* 0 unless the job is a write */
    int64_t low, high;
    int64_t origin, step; /* tile i begins at origin + i * step, or at `low` */
} npar_band;

typedef struct {
    int64_t first, count; /* bands, each of a different file */
    int64_t tiles;
} npar_task;

typedef struct {
    int64_t start, end;  /* in the stream */
    int64_t slot, patch; /* its first of each */
} npar_extent;

typedef struct {
    const npar_job *job;
    npar_list moves;        /* by their start in the stream */
    npar_list bands, tasks; /* in an order that takes each file front to back */
    npar_extent *extents;   /* per file */
    bool *verified;         /* per checksum, whether a run may read all of its range */
    int64_t bytes;          /* of the files, or else of the moves */
    int64_t buffer;         /* bytes that a tile needs */
} npar_plan;

/* Borrows `job` and its tables. The plan is never changed afterwards, and needs freeing even on failure. */
npar_result npar_plan_make(npar_plan *plan, const npar_job *job);
void npar_plan_free(npar_plan *plan);

/* Counts, for each tensor, the elements that some source holds. */
npar_result npar_plan_coverage(const npar_job *job, int64_t *elements);

/* The type in which a move is written, compared or fingerprinted. */
npar_dtype npar_move_dtype(const npar_job *job, const npar_move *move);

static inline int64_t npar_band_cut(const npar_band *band, int64_t tile) {
    return npar_min(npar_max(band->origin + tile * band->step, band->low), band->high);
}

/* The steps of npar_plan_make. The first leaves only the box of each move's place set. */
npar_result npar_plan_intersect(npar_plan *plan);
npar_result npar_plan_schedule(npar_plan *plan);

#endif
