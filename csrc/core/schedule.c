/* Cuts the stream into bands, and orders them as tasks. */
#include <stdlib.h>

#include "core/plan.h"

#define DEEPEST 256 /* files waiting for others to catch up, which is the depth of the recursion */

/* A band before it has a task. Those of different files with the same key want the same source bytes. */
typedef struct {
    int64_t file, low, high;
    int64_t bytes;
    bool crosswise; /* its lines cut across those of a source, so a tile takes little from each of those */
    struct key {
        int64_t stored, line, lines;
    } key;             /* `stored` is -1 if nothing needs to be read */
    int64_t next_twin; /* a ring of the drafts with this key, or -1 */
} draft;

typedef struct {
    int64_t next, stop; /* drafts */
    bool open, busy;
} progress;

typedef struct {
    npar_plan *plan;
    npar_list drafts;
    progress *files;
    int64_t open;
} scheduler;

static bool crosses(const npar_job *job, const npar_move *move, const npar_rect *rect) {
    if (!rect || npar_rect_in_memory(job, rect) || rect->box.rows == 1 || rect->box.cols == 1) return false;
    return (rect->row_stride < rect->col_stride) != (move->place.row_stride < move->place.col_stride);
}

static struct key key_of(const npar_job *job, const npar_move *move) {
    if (!move->from || npar_rect_in_memory(job, move->from)) return (struct key){-1, 0, 0};
    npar_grid grid = npar_rect_grid(job, move->from, move->place.box);
    int64_t line = (grid.start - job->stored.at[move->from->stored].offset) /
                   npar_max(npar_max(grid.row_stride, grid.col_stride), 1);
    return (struct key){move->from->stored, line, npar_grid_lines(move->place).count};
}

/* Gathers the moves that interleave with move `*next`, which is left at the first that does not. */
static draft gather(const npar_plan *plan, int64_t *next, int64_t file) {
    const npar_job *job = plan->job;
    const npar_move *moves = plan->moves.items;
    draft d = {file, moves[*next].place.start, 0, 0, false, key_of(job, &moves[*next]), -1};
    do {
        const npar_move *move = &moves[(*next)++];
        d.high = move->reach;
        d.bytes += npar_box_area(move->place.box) * move->place.size;
        d.crosswise |=
            crosses(job, move, move->from) || (job->kind != NPAR_WRITE && crosses(job, move, move->to));
    } while (*next < plan->moves.count && moves[*next].place.start < d.high);
    return d;
}

/* A fill has its targets to read into, and a comparison has two sides. */
static void reserve(npar_plan *plan, int64_t bytes) {
    npar_job_kind kind = plan->job->kind;
    int64_t sides = kind == NPAR_FILL ? 0 : kind == NPAR_WRITE ? 1 : 2;
    plan->buffer = npar_max(plan->buffer, sides * npar_ceil_div(bytes, NPAR_SLACK) * NPAR_SLACK);
}

static bool add_task(npar_plan *plan, const npar_band *bands, int64_t count) {
    npar_task *task = npar_list_push(&plan->tasks, sizeof *task);
    if (!task) return false;
    *task = (npar_task){plan->bands.count, count, 1};
    int64_t buffer = 0;
    for (int64_t i = 0; i < count; i++) {
        npar_band *band = npar_list_push(&plan->bands, sizeof *band);
        if (!band) return false;
        *band = bands[i];
        task->tiles = npar_max(task->tiles, npar_ceil_div(band->high - band->origin, band->step));
        buffer += npar_min(band->step, band->high - band->low) + 3 * NPAR_SLACK;
    }
    reserve(plan, buffer);
    return true;
}

/* Jobs that write no file: tasks of one band, which may run in any order. */
static bool schedule_tensors(npar_plan *plan) {
    const npar_job *job = plan->job;
    int64_t last_bytes = job->sizes.tile;
    for (int64_t next = 0; next < plan->moves.count;) {
        draft d = gather(plan, &next, 0);
        if (last_bytes + d.bytes <= job->sizes.tile) {
            npar_band *last = (npar_band *)plan->bands.items + plan->bands.count - 1;
            last->high = d.high;
            last->step = last->high - last->low;
            last_bytes += d.bytes;
            reserve(plan, last_bytes + NPAR_SLACK);
            continue;
        }
        int64_t tile = d.crosswise ? job->sizes.large_tile : job->sizes.tile;
        int64_t step = npar_ceil_div(d.high - d.low, npar_ceil_div(d.bytes, tile));
        /* However unevenly the moves fill the band, no part of one may outgrow the buffer. */
        if (job->kind != NPAR_FILL) step = npar_min(step, tile);
        if (!add_task(plan, &(npar_band){0, d.low, d.high, d.low, step}, 1)) return false;
        last_bytes = step < d.high - d.low ? tile : d.bytes;
    }
    return true;
}

static bool add_draft(scheduler *s, draft d) {
    draft *added = npar_list_push(&s->drafts, sizeof *added);
    if (added) *added = d;
    return added;
}

static bool add_frame(scheduler *s, int64_t file, int64_t low, int64_t high) {
    return add_draft(s, (draft){file, low, high, high - low, false, {-1, 0, 0}, -1});
}

static bool draft_files(scheduler *s) {
    const npar_plan *plan = s->plan;
    const npar_move *moves = plan->moves.items;
    for (int64_t file = 0, next = 0; file < plan->job->files.count; file++) {
        int64_t at = plan->extents[file].start, end = plan->extents[file].end;
        s->files[file].next = s->drafts.count;
        while (next < plan->moves.count && moves[next].place.start < end) {
            draft d = gather(plan, &next, file);
            if ((at < d.low && !add_frame(s, file, at, d.low)) || !add_draft(s, d)) return false;
            at = d.high;
        }
        if ((at < end || s->files[file].next == s->drafts.count) && !add_frame(s, file, at, end))
            return false;
        s->files[file].stop = s->drafts.count;
    }
    return true;
}

static int compare_keys(const struct key *a, const struct key *b) {
    if (a->stored != b->stored) return npar_order(a->stored, b->stored);
    return a->line != b->line ? npar_order(a->line, b->line) : npar_order(a->lines, b->lines);
}

static int by_key(const void *left, const void *right) {
    const draft *a = *(draft *const *)left, *b = *(draft *const *)right;
    int order = compare_keys(&a->key, &b->key);
    return order ? order : npar_order(a - b, 0);
}

static bool link_twins(scheduler *s) {
    draft *drafts = s->drafts.items, **sorted = npar_sys_zeroed(s->drafts.count, sizeof *sorted);
    if (!sorted) return false;
    int64_t count = 0;
    for (int64_t i = 0; i < s->drafts.count; i++)
        if (drafts[i].key.stored >= 0) sorted[count++] = &drafts[i];
    qsort(sorted, (size_t)count, sizeof *sorted, by_key);
    for (int64_t first = 0, stop; first < count; first = stop) {
        for (stop = first + 1; stop < count && !compare_keys(&sorted[first]->key, &sorted[stop]->key);)
            stop++;
        if (sorted[first]->file == sorted[stop - 1]->file) continue;
        for (int64_t i = first; i < stop; i++)
            sorted[i]->next_twin = sorted[i + 1 < stop ? i + 1 : first] - drafts;
    }
    free(sorted);
    return true;
}

/* Tiles begin at multiples of their size in the file, which lets the kernel use its largest pages. */
static bool add_alone(scheduler *s, const draft *d) {
    npar_plan *plan = s->plan;
    int64_t step = d->crosswise ? plan->job->sizes.large_tile : plan->job->sizes.tile;
    npar_band band = {d->file, d->low, d->high, d->low - (d->low - plan->extents[d->file].start) % step,
                      step};
    if (plan->tasks.count) {
        const npar_task *task = (npar_task *)plan->tasks.items + plan->tasks.count - 1;
        const npar_band *last = (npar_band *)plan->bands.items + task->first;
        if (task->count == 1 && last->file == band.file && last->step == step) {
            band.low = last->low;
            band.origin = last->origin;
            plan->tasks.count--;
            plan->bands.count--;
        }
    }
    return add_task(plan, &band, 1);
}

/* Tile i takes the same lines of every band, if a line of each fits. */
static bool add_together(scheduler *s, const draft *const *members, int64_t count) {
    const npar_sizes *sizes = &s->plan->job->sizes;
    int64_t bytes = 0, lines = members[0]->key.lines, tile = count * sizes->tile;
    for (int64_t i = 0; i < count; i++) {
        bytes += members[i]->high - members[i]->low;
        if ((members[i]->high - members[i]->low) % lines) lines = 1;
        if (members[i]->crosswise) tile = sizes->large_tile;
    }
    tile = npar_min(tile, sizes->large_tile);
    int64_t lines_per_tile = tile / (bytes / lines);
    npar_band bands[NPAR_MOST_BANDS];
    for (int64_t i = 0; i < count; i++) {
        const draft *d = members[i];
        int64_t step = lines_per_tile ? (d->high - d->low) / lines * lines_per_tile
                                      : npar_ceil_div(d->high - d->low, npar_ceil_div(bytes, tile));
        bands[i] = (npar_band){d->file, d->low, d->high, d->low, step};
    }
    return add_task(s->plan, bands, count);
}

static void claim(scheduler *s, progress *file) {
    s->open += !file->open;
    file->open = file->busy = true;
}

static void pass(scheduler *s, progress *file) {
    if (++file->next == file->stop) s->open--;
}

/* Schedules the drafts of a claimed file up to `stop`. Before one that has twins, their files are brought up
 * to them, so that all go in one task. A twin is left for later if its file is itself waiting, which would be
 * a cycle, or if it cannot be opened yet. */
static bool advance(scheduler *s, progress *file, int64_t stop, int depth) {
    const draft *drafts = s->drafts.items;
    while (file->next < stop) {
        const draft *members[NPAR_MOST_BANDS] = {&drafts[file->next]};
        int64_t count = 1, twin = members[0]->next_twin;
        for (int tries = 1; twin >= 0 && twin != file->next && tries < NPAR_MOST_BANDS && depth < DEEPEST;
             tries++, twin = drafts[twin].next_twin) {
            progress *other = &s->files[drafts[twin].file];
            if (other->busy || other->next > twin) continue;
            if (!other->open && s->open >= s->plan->job->sizes.open_files) continue;
            claim(s, other);
            if (!advance(s, other, twin, depth + 1)) return false;
            members[count++] = &drafts[twin];
        }
        if (!(count == 1 ? add_alone(s, members[0]) : add_together(s, members, count))) return false;
        pass(s, file);
        for (int64_t i = 1; i < count; i++) {
            /* The others go on until they need company again, so that none stays open just for its tail. */
            progress *other = &s->files[members[i]->file];
            for (pass(s, other); other->next < other->stop && drafts[other->next].next_twin < 0;
                 pass(s, other))
                if (!add_alone(s, &drafts[other->next])) return false;
            other->busy = false;
        }
    }
    return true;
}

static bool schedule_files(npar_plan *plan) {
    int64_t count = plan->job->files.count;
    scheduler s = {plan, {0}, npar_sys_zeroed(count, sizeof(progress)), 0};
    bool ok = s.files && draft_files(&s) && link_twins(&s);
    /* Only a file being advanced opens others, so once it is finished there is room for the next. */
    for (int64_t i = 0; ok && i < count; i++) {
        if (s.files[i].next == s.files[i].stop) continue;
        claim(&s, &s.files[i]);
        ok = advance(&s, &s.files[i], s.files[i].stop, 0);
    }
    free(s.drafts.items);
    free(s.files);
    return ok;
}

npar_result npar_plan_schedule(npar_plan *plan) {
    bool ok = plan->job->kind == NPAR_WRITE ? schedule_files(plan) : schedule_tensors(plan);
    return npar_result_of(ok ? NPAR_DONE : NPAR_NO_MEMORY, 0);
}
