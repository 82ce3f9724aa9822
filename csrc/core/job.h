/* A job, as tables of int64 that neuronpar/plan/tables.py packs. Rows refer to each other by index, and -1
 * is none. Offsets and strides are bytes. */
#ifndef NPAR_JOB_H
#define NPAR_JOB_H

#include "core/dtype.h"
#include "core/grid.h"

typedef enum {
    NPAR_FILL,           /* sources into targets in memory */
    NPAR_WRITE,          /* sources into targets that are the slots of files */
    NPAR_COMPARE,        /* sources against the targets, which are read as well */
    NPAR_CHECK_REPLICAS, /* overlapping sources against each other, within the targets' boxes */
    NPAR_FINGERPRINT,    /* of the sources */
    NPAR_JOB_KINDS
} npar_job_kind;

typedef enum { NPAR_IN_MEMORY, NPAR_IN_FILE, NPAR_IN_HOST, NPAR_STORE_KINDS } npar_store_kind;

typedef struct {
    int64_t kind, size; /* memory has no size */
    int64_t gap;        /* reading this many unwanted bytes costs as much as one more read */
    /* If set, what is read has half of `size`, and each half of its bytes stands for one of 16 codes. */
    int64_t packed, codes[2];
} npar_store;

typedef struct {
    int64_t store, offset, size, crc;
} npar_checksum;

/* A logical tensor, seen as a matrix whose columns are its last axis. */
typedef struct {
    int64_t rows, cols;
} npar_tensor;

/* A stored tensor. For the target of a write, `store` is the file, and `offset` the slot's place in it. */
typedef struct {
    int64_t store, offset, dtype, checksum;
} npar_stored;

/* Element (r, c) of a logical tensor takes factor ((row + r) / block_rows, (col + c) / block_cols). */
typedef struct {
    int64_t stored, row_stride, col_stride, block_rows, block_cols, row, col;
} npar_factors;

/* A box of a logical tensor, or of a target's padding if `tensor` is -1, and where it is stored. */
typedef struct {
    int64_t tensor;
    npar_box box;
    int64_t stored, start, row_stride, col_stride, factors;
} npar_rect;

/* Slots are in the order of their files, and of their places in them. */
typedef struct {
    int64_t stored, size;
    int64_t position; /* in the frame */
} npar_slot;

/* The place in a frame of a slot's CRC-32. Patches are in the order of their files, and of `position`. */
typedef struct {
    int64_t slot, position;
} npar_patch;

typedef struct {
    int64_t frame_size, slots, patches; /* how many of each it has */
} npar_file;

typedef struct {
    int64_t tile;       /* bytes, usually */
    int64_t large_tile; /* bytes at most, where small tiles would mean many small reads or writes */
    int64_t open_files; /* outputs at a time */
} npar_sizes;

#define NPAR_TABLE(type)                                                                                     \
    struct {                                                                                                 \
        const type *at;                                                                                      \
        int64_t count;                                                                                       \
    }

typedef struct {
    npar_job_kind kind;
    npar_sizes sizes;
    NPAR_TABLE(npar_store) stores;
    NPAR_TABLE(npar_checksum) checksums;
    NPAR_TABLE(npar_tensor) tensors;
    NPAR_TABLE(npar_stored) stored;
    NPAR_TABLE(npar_factors) factors;
    NPAR_TABLE(npar_rect) sources, targets; /* of those that overlap and are read, the first counts */
    NPAR_TABLE(npar_file) files;
    NPAR_TABLE(npar_slot) slots;
    NPAR_TABLE(npar_patch) patches;
} npar_job;

/* The numbers are shared with neuronpar/plan/engine.py. Each comment says what `index` refers to. */
typedef enum {
    NPAR_DONE,
    NPAR_NO_MEMORY,
    NPAR_STOPPED,      /* a callback said so */
    NPAR_BAD_TABLE,    /* the tables contradict themselves */
    NPAR_BAD_TILING,   /* the stored tensor whose rects do not cover it exactly once */
    NPAR_BAD_TYPE,     /* the tensor whose type cannot be converted */
    NPAR_NO_SOURCE,    /* the tensor with an element that no source holds */
    NPAR_READ_FAILED,  /* the store */
    NPAR_READ_SHORT,   /* the store */
    NPAR_BAD_CHECKSUM, /* the checksum */
    NPAR_WRITE_FAILED  /* the file */
} npar_code;

typedef struct {
    npar_code code;
    int64_t index;
    int error; /* errno */
} npar_result;

static inline npar_result npar_result_of(npar_code code, int64_t index) {
    return (npar_result){code, index, 0};
}

static inline npar_dtype npar_rect_dtype(const npar_job *job, const npar_rect *rect) {
    return (npar_dtype)job->stored.at[rect->stored].dtype;
}

static inline npar_grid npar_rect_grid(const npar_job *job, const npar_rect *rect, npar_box box) {
    int64_t size = npar_dtype_size(npar_rect_dtype(job, rect));
    return npar_grid_narrow((npar_grid){rect->box, rect->start, rect->row_stride, rect->col_stride, size},
                            box);
}

static inline bool npar_rect_in_memory(const npar_job *job, const npar_rect *rect) {
    return job->stores.at[job->stored.at[rect->stored].store].kind == NPAR_IN_MEMORY;
}

/* The factors that `box` of a quantized rect needs. */
npar_grid npar_factors_grid(const npar_job *job, const npar_factors *factors, npar_box box);

/* Checks every index, bound and product, so that nothing later needs to. */
npar_result npar_job_check(const npar_job *job);

#endif
