/* One tile of each kind of job. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/runner.h"

/* The parts of moves whose elements start in a range of the stream or, if `straddling`, touch it. */
typedef struct {
    const npar_move *move, *next, *stop;
    int64_t low, high;
    bool straddling;
    npar_box box, boxes[3];
    int taken, count;
} parts;

static parts find_parts(const npar_plan *plan, int64_t low, int64_t high, bool straddling) {
    const npar_move *moves = plan->moves.items;
    if (!moves || low == high) return (parts){0};
    int64_t first = 0;
    for (int64_t stop = plan->moves.count; first < stop;) {
        int64_t middle = (first + stop) / 2;
        if (moves[middle].reach <= low)
            first = middle + 1;
        else
            stop = middle;
    }
    return (parts){.next = moves + first,
                   .stop = moves + plan->moves.count,
                   .low = low,
                   .high = high,
                   .straddling = straddling};
}

static bool next_part(parts *p) {
    while (p->taken == p->count) {
        if (p->next == p->stop || p->next->place.start >= p->high) return false;
        p->move = p->next++;
        int64_t low = p->straddling ? p->low - p->move->place.size + 1 : p->low;
        p->count = npar_grid_clip(p->move->place, low, p->high, p->boxes);
        p->taken = 0;
    }
    p->box = p->boxes[p->taken++];
    return true;
}

static int64_t part_bytes(const npar_job *job, const parts *p) {
    return npar_box_area(p->box) * npar_dtype_size(npar_move_dtype(job, p->move));
}

static bool supply(npar_worker *worker, const parts *p, npar_matrix dst) {
    if (p->move->from) return npar_want(worker, p->move->from, p->box, dst);
    char zero[16] = {0};
    npar_matrix_copy(&dst, &(npar_matrix){zero, 0, 0, dst.dtype}, p->box.rows, p->box.cols, false);
    return true;
}

/* What is loaded mostly goes to new memory, whose pages cost less in one call than in a fault each. */
static void populate(npar_matrix dst, npar_box box) {
#ifdef MADV_POPULATE_WRITE
    int64_t size = npar_dtype_size(dst.dtype), bytes = npar_box_area(box) * size;
    if (bytes < 1 << 16 || dst.col_stride != size || (box.rows > 1 && dst.row_stride != box.cols * size))
        return;
    size_t lead = (uintptr_t)dst.data % (size_t)sysconf(_SC_PAGESIZE);
    madvise(dst.data - lead, lead + (size_t)bytes, MADV_POPULATE_WRITE);
#else
    (void)dst, (void)box;
#endif
}

static bool fill(npar_worker *worker, int64_t low, int64_t high) {
    npar_runner *runner = worker->runner;
    int64_t bytes = 0;
    for (parts p = find_parts(runner->plan, low, high, false); next_part(&p);
         bytes += part_bytes(runner->job, &p)) {
        npar_matrix dst = npar_memory_matrix(runner, p.move->to, p.box);
        if (p.move->from && !npar_rect_in_memory(runner->job, p.move->from)) populate(dst, p.box);
        if (!supply(worker, &p, dst)) return false;
    }
    if (!npar_fetch(worker)) return false;
    runner->bytes_written += bytes;
    runner->done += bytes;
    return true;
}

static bool write_files(npar_worker *worker, const npar_band *bands, int64_t count, int64_t tile) {
    npar_runner *runner = worker->runner;
    char *data[NPAR_MOST_BANDS];
    int64_t used = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t low = npar_band_cut(&bands[i], tile), high = npar_band_cut(&bands[i], tile + 1);
        data[i] = worker->buffer + used + NPAR_SLACK;
        used += (npar_ceil_div(high - low, NPAR_SLACK) + 2) * NPAR_SLACK;
        for (parts p = find_parts(runner->plan, low, high, true); next_part(&p);) {
            npar_dtype dtype = npar_rect_dtype(runner->job, p.move->to);
            if (!supply(worker, &p,
                        npar_grid_matrix(npar_grid_narrow(p.move->place, p.box), data[i], low, dtype)))
                return false;
        }
    }
    if (!npar_fetch(worker)) return false;
    for (int64_t i = 0; i < count; i++) {
        int64_t low = npar_band_cut(&bands[i], tile), high = npar_band_cut(&bands[i], tile + 1);
        /* A band that has run out has nothing to add, but an empty file still has to be made. */
        if ((low < high || !tile) && !npar_output_append(worker, bands[i].file, low, high, data[i]))
            return false;
    }
    return true;
}

/* A part to be compared or fingerprinted, and where its two sides will be once they are fetched. */
typedef struct {
    const npar_move *move;
    npar_box box;
    npar_matrix ours, theirs;
} pair;

/* The pair's share of its tensor's finding. */
static uint64_t judge(const npar_runner *runner, const pair *p, int64_t pitch, npar_measures *part,
                      npar_box *first) {
    const npar_run *run = runner->run;
    bool measured = run->measures && p->ours.dtype >= NPAR_F64;
    if (!p->move->to)
        return measured
                   ? (uint64_t)npar_measure_values(part, p->ours, p->box, first)
                   : npar_matrix_fingerprint(&p->ours, p->box.rows, p->box.cols,
                                             (uint64_t)(p->box.row * pitch + p->box.col), (uint64_t)pitch);
    if (measured && run->tolerance)
        return (uint64_t)npar_measure_distance(part, p->ours, p->theirs, p->box, *run->tolerance, first);
    int64_t count = npar_count_differences(p->ours, p->theirs, p->box, first);
    npar_dtype ours = npar_rect_dtype(runner->job, p->move->from),
               theirs = npar_rect_dtype(runner->job, p->move->to);
    if (measured && (count || ours != theirs)) {
        int64_t far = npar_measure_distance(part, p->ours, p->theirs, p->box, npar_rounding(ours, theirs),
                                            &(npar_box){0});
        part->unexplained = far - part->nans;
    }
    return (uint64_t)count;
}

static void examine(npar_runner *runner, const pair *p) {
    const npar_rect *from = p->move->from;
    int64_t pitch = runner->job->tensors.at[from->tensor].cols;
    npar_box first = p->box;
    npar_measures part = {0};
    uint64_t value = judge(runner, p, pitch, &part, &first);
    if (runner->run->measures) {
        pthread_mutex_lock(&runner->lock);
        npar_measures_add(&runner->run->measures[from->tensor], &part);
        pthread_mutex_unlock(&runner->lock);
    }
    if (!value) return;
    npar_finding found = {0, first.row * pitch + first.col, from->stored,
                          p->move->to ? p->move->to->stored : -1};
    pthread_mutex_lock(&runner->lock);
    npar_finding *finding = &runner->run->findings[from->tensor];
    found.value = finding->value + value;
    if (!finding->value || found.position < finding->position ||
        (found.position == finding->position && found.theirs < finding->theirs))
        *finding = found;
    finding->value = found.value;
    pthread_mutex_unlock(&runner->lock);
}

static bool examine_pairs(npar_worker *worker, int64_t bytes) {
    if (!npar_fetch(worker)) return false;
    for (int64_t i = 0; i < worker->pairs.count; i++)
        examine(worker->runner, (pair *)worker->pairs.items + i);
    worker->pairs.count = 0;
    worker->runner->done += bytes;
    return npar_proceed(worker);
}

/* Uses the elements where they are if that is in rows in memory, and otherwise has them packed at `data`. */
static bool locate(npar_worker *worker, const npar_rect *rect, const parts *p, char *data,
                   npar_matrix *matrix) {
    const npar_job *job = worker->runner->job;
    npar_dtype dtype = npar_move_dtype(job, p->move);
    if (npar_rect_in_memory(job, rect) && rect->factors < 0 && npar_rect_dtype(job, rect) == dtype &&
        rect->col_stride == npar_dtype_size(dtype)) {
        *matrix = npar_memory_matrix(worker->runner, rect, p->box);
        worker->bytes_read += part_bytes(job, p);
        return true;
    }
    *matrix = (npar_matrix){data, p->box.cols * npar_dtype_size(dtype), npar_dtype_size(dtype), dtype};
    return npar_want(worker, rect, p->box, *matrix);
}

static bool inspect(npar_worker *worker, int64_t low, int64_t high) {
    const npar_plan *plan = worker->runner->plan;
    int64_t half = plan->buffer / 2, used = 0;
    for (parts p = find_parts(plan, low, high, false); next_part(&p); used += part_bytes(plan->job, &p)) {
        if (used + part_bytes(plan->job, &p) > half) {
            if (!examine_pairs(worker, used)) return false;
            used = 0;
        }
        pair *added = npar_list_push(&worker->pairs, sizeof *added);
        if (!added) return npar_fail(worker->runner, NPAR_NO_MEMORY, 0, 0);
        *added = (pair){.move = p.move, .box = p.box};
        if (!locate(worker, p.move->from, &p, worker->buffer + used, &added->ours) ||
            (p.move->to && !locate(worker, p.move->to, &p, worker->buffer + half + used, &added->theirs)))
            return false;
    }
    return examine_pairs(worker, used);
}

bool npar_tile_run(npar_worker *worker, const npar_task *task, int64_t tile) {
    const npar_plan *plan = worker->runner->plan;
    const npar_band *bands = (const npar_band *)plan->bands.items + task->first;
    if (plan->job->kind == NPAR_WRITE) return write_files(worker, bands, task->count, tile);
    int64_t low = npar_band_cut(bands, tile), high = npar_band_cut(bands, tile + 1);
    return plan->job->kind == NPAR_FILL ? fill(worker, low, high) : inspect(worker, low, high);
}
