/* Brings what a tile wants from its sources, in as few reads as pay. */
#include <stdlib.h>

#include "core/runner.h"

#define STREAM_FROM                                                                                          \
    ((int64_t)32 << 20) /* bytes in a fill, past which its targets would not stay in cache                   \
                         */
#define PADDING 256     /* bytes between stored tensors that are always worth reading over */
/* So many reads in a row, each so long or from disk, show slow storage rather than a busy processor. */
#define SLOW_READS 6
#define SLOW_NANOSECONDS 200000
#define SLOW_GAP ((int64_t)512 << 10)

typedef struct {
    const npar_rect *rect;
    int64_t store;
    npar_grid grid; /* in the store */
    npar_matrix dst;
} want;

static bool load_scale(npar_worker *worker, const npar_factors *factors, npar_box box, npar_scale *scale) {
    npar_runner *runner = worker->runner;
    const npar_stored *stored = &runner->job->stored.at[factors->stored];
    npar_grid grid = npar_factors_grid(runner->job, factors, box);
    *scale = (npar_scale){{0},
                          factors->block_rows,
                          factors->block_cols,
                          (factors->row + box.row) % factors->block_rows,
                          (factors->col + box.col) % factors->block_cols};
    if (runner->job->stores.at[stored->store].kind == NPAR_IN_MEMORY) {
        scale->factors =
            npar_grid_matrix(grid, runner->run->places[stored->store], 0, (npar_dtype)stored->dtype);
        return true;
    }
    int64_t size = npar_grid_end(grid) - grid.start;
    if (size > worker->factors_size) {
        free(worker->factors);
        worker->factors = npar_sys_buffer(size);
        worker->factors_size = worker->factors ? size : 0;
        if (!worker->factors) return npar_fail(runner, NPAR_NO_MEMORY, 0, 0);
    }
    scale->factors = npar_grid_matrix(grid, worker->factors, grid.start, (npar_dtype)stored->dtype);
    return npar_input_read(worker, stored->store, grid.start, worker->factors, size) &&
           npar_input_verify(worker, factors->stored, grid.start, worker->factors, size);
}

static npar_matrix destination(const want *w, npar_box box) {
    return npar_from_element(w->dst, box.row - w->grid.box.row, box.col - w->grid.box.col);
}

/* Hands over a box of what was wanted, which is now in `src`. */
static bool deliver(npar_worker *worker, const want *w, npar_box box, npar_matrix src) {
    npar_runner *runner = worker->runner;
    const npar_job *job = runner->job;
    npar_scale scale;
    bool scaled = w->rect->factors >= 0, fills = job->kind == NPAR_FILL;
    if (scaled && !load_scale(worker, &job->factors.at[w->rect->factors], box, &scale)) return false;
    bool stream = fills && runner->plan->bytes >= STREAM_FROM;
    if (npar_transfer(destination(w, box), src, box.rows, box.cols, scaled ? &scale : NULL, stream)) {
        pthread_mutex_lock(&runner->lock);
        runner->run->findings[w->rect->tensor].value = 1;
        pthread_mutex_unlock(&runner->lock);
    }
    return true;
}

bool npar_want(npar_worker *worker, const npar_rect *rect, npar_box box, npar_matrix dst) {
    const npar_job *job = worker->runner->job;
    want w = {rect, job->stored.at[rect->stored].store, npar_rect_grid(job, rect, box), dst};
    if (npar_rect_in_memory(job, rect)) {
        worker->bytes_read += npar_box_area(box) * w.grid.size;
        return deliver(worker, &w, box, npar_memory_matrix(worker->runner, rect, box));
    }
    want *added = npar_list_push(&worker->wants, sizeof *added);
    if (added) *added = w;
    return added || npar_fail(worker->runner, NPAR_NO_MEMORY, 0, 0);
}

/* Whether each line can be read straight to its destination. */
static bool lines_go_straight(const npar_job *job, const want *w, npar_lines lines) {
    int64_t step = lines.columns ? w->dst.row_stride : w->dst.col_stride;
    return w->rect->factors < 0 && w->dst.dtype == npar_rect_dtype(job, w->rect) &&
           lines.step == w->grid.size && (lines.length == 1 || step == w->grid.size);
}

static bool goes_straight(const npar_job *job, const want *w, npar_lines lines) {
    int64_t stride = lines.columns ? w->dst.col_stride : w->dst.row_stride;
    return lines_go_straight(job, w, lines) && lines.stride == lines.span &&
           (lines.count == 1 || stride == lines.span);
}

/* Wants that lie close together in one store. */
typedef struct {
    const want *wants;
    int64_t count, start, end;
    int64_t gap, window;
    int64_t bytes, lines; /* of all the wants */
    bool straight;        /* they are contiguous, here and at their destination */
    bool ordered;
} cluster;

static cluster gather(const npar_worker *worker, const want *wants, int64_t count) {
    const npar_runner *runner = worker->runner;
    const npar_store *store = &runner->job->stores.at[wants->store];
    cluster c = {wants, 0, wants->grid.start, wants->grid.start, store->gap, 0, 0, 0, true, true};
    if (runner->slow) c.gap = npar_max(c.gap, SLOW_GAP);
    c.window = npar_min(npar_max(runner->job->sizes.tile, 8 * c.gap), runner->run->window);
    for (const want *w = wants; c.count < count && w->store == wants->store; w++, c.count++) {
        npar_lines lines = npar_grid_lines(w->grid);
        int64_t distance = w->grid.start - c.end, end = npar_grid_end(w->grid);
        bool straight = c.straight && !distance && goes_straight(runner->job, w, lines) &&
                        (uintptr_t)w->dst.data == (uintptr_t)wants->dst.data + (uintptr_t)(c.end - c.start);
        if (c.count && !straight && distance >= 0) {
            /* Joining saves a read, but costs the bytes between and a copy out of the window. */
            bool pays = end - c.start <= 16 * c.gap && distance <= npar_max(PADDING, c.bytes / 16);
            if (distance > c.gap || !(pays || w->rect == w[-1].rect)) break;
        }
        c.straight = straight;
        c.ordered &= npar_lines_ordered(lines, w->grid.size);
        c.end = npar_max(c.end, end);
        c.bytes += lines.count * lines.span;
        c.lines += lines.count;
    }
    return c;
}

static bool read_range(npar_worker *worker, const want *wants, int64_t count, int64_t start, int64_t end,
                       char *data) {
    if (!npar_input_read(worker, wants->store, start, data, end - start)) return false;
    for (int64_t i = 0; i < count; i++)
        if ((!i || wants[i].rect->stored != wants[i - 1].rect->stored) &&
            !npar_input_verify(worker, wants[i].rect->stored, start, data, end - start))
            return false;
    return true;
}

/* The boxes of a want whose elements start in [low, high). */
static int clip(const want *w, int64_t low, int64_t high, npar_box boxes[3]) {
    if (w->grid.start < low || npar_grid_end(w->grid) > high)
        return npar_grid_clip(w->grid, low, high, boxes);
    boxes[0] = w->grid.box;
    return 1;
}

/* Reads everything from the cluster's start to its end, a window at a time. */
static bool fetch_span(npar_worker *worker, const cluster *c) {
    int64_t step = npar_ceil_div(c->end - c->start, npar_ceil_div(c->end - c->start, c->window));
    for (int64_t low = c->start; low < c->end; low += step) {
        npar_box boxes[3];
        int64_t start = c->end, end = low;
        for (const want *w = c->wants; w < c->wants + c->count; w++)
            for (int n = clip(w, low, low + step, boxes); n--;) {
                npar_grid grid = npar_grid_narrow(w->grid, boxes[n]);
                start = npar_min(start, grid.start);
                end = npar_max(end, npar_grid_end(grid));
            }
        if (start < end && !read_range(worker, c->wants, c->count, start, end, worker->window)) return false;
        for (const want *w = c->wants; w < c->wants + c->count; w++)
            for (int i = 0, n = clip(w, low, low + step, boxes); i < n; i++) {
                npar_dtype dtype = npar_rect_dtype(worker->runner->job, w->rect);
                npar_matrix src =
                    npar_grid_matrix(npar_grid_narrow(w->grid, boxes[i]), worker->window, start, dtype);
                if (!deliver(worker, w, boxes[i], src)) return false;
            }
    }
    return true;
}

/* Reads `count` lines of `box` to places `stride` apart. */
static bool read_lines(npar_worker *worker, const want *w, npar_lines lines, npar_box box, char *data,
                       int64_t stride) {
    int64_t count = lines.columns ? box.cols : box.rows, length = lines.columns ? box.rows : box.cols;
    int64_t start = npar_grid_narrow(w->grid, box).start, span = (length - 1) * lines.step + w->grid.size;
    for (int64_t i = 0; i < count; i++, start += lines.stride)
        if (!read_range(worker, w, 1, start, start + span, data + i * stride)) return false;
    return true;
}

/* Reads a want line by line, leaving out what lies between. */
static bool fetch_lines(npar_worker *worker, const want *w, int64_t window) {
    const npar_job *job = worker->runner->job;
    npar_lines lines = npar_grid_lines(w->grid);
    if (lines_go_straight(job, w, lines))
        return read_lines(worker, w, lines, w->grid.box, w->dst.data,
                          lines.columns ? w->dst.col_stride : w->dst.row_stride);
    int64_t length = lines.span <= window ? lines.length : window / npar_max(lines.step, 1) + 1;
    int64_t span = (length - 1) * lines.step + w->grid.size, count = npar_max(window / span, 1);
    npar_matrix src = {worker->window, lines.columns ? lines.step : span, lines.columns ? span : lines.step,
                       npar_rect_dtype(job, w->rect)};
    for (int64_t line = 0; line < lines.count; line += count)
        for (int64_t element = 0; element < lines.length; element += length) {
            npar_box box = npar_lines_box(w->grid, lines, line, npar_min(count, lines.count - line), element,
                                          npar_min(length, lines.length - element));
            if (!read_lines(worker, w, lines, box, worker->window, span) || !deliver(worker, w, box, src))
                return false;
        }
    return true;
}

/* Before many small reads of a local file, times a few, which usually ends with the first. */
static bool probe(npar_worker *worker, const cluster *c) {
    npar_runner *runner = worker->runner;
    const want *w = c->wants;
    npar_lines lines = npar_grid_lines(w->grid);
    if (runner->slow || runner->job->stores.at[w->store].kind != NPAR_IN_FILE || lines.count < 2 * SLOW_READS)
        return true;
    for (int64_t i = 0; i < SLOW_READS; i++) {
        int64_t disk_reads = npar_sys_disk_reads(), before = npar_sys_nanoseconds();
        if (!npar_input_read(worker, w->store, w->grid.start + i * lines.stride, worker->window, 1))
            return false;
        worker->bytes_read--;
        bool quick = npar_sys_nanoseconds() - before < SLOW_NANOSECONDS;
        if (quick && npar_sys_disk_reads() == disk_reads) return true;
    }
    runner->slow = true;
    return true;
}

static bool span_pays(const cluster *c) {
    int64_t span = c->end - c->start;
    return (c->ordered || span <= c->window) && (span - c->bytes) / c->lines <= c->gap;
}

static int by_place(const void *left, const void *right) {
    const want *a = left, *b = right;
    return a->store != b->store ? npar_order(a->store, b->store) : npar_order(a->grid.start, b->grid.start);
}

bool npar_fetch(npar_worker *worker) {
    want *wants = worker->wants.items;
    int64_t count = worker->wants.count;
    worker->wants.count = 0;
    if (count) qsort(wants, (size_t)count, sizeof *wants, by_place);
    for (cluster c; count; wants += c.count, count -= c.count) {
        c = gather(worker, wants, count);
        if (c.straight) {
            if (!read_range(worker, wants, c.count, c.start, c.end, wants->dst.data)) return false;
            continue;
        }
        /* An element may begin in the window's last byte. */
        if (!worker->window) worker->window = npar_sys_buffer(worker->runner->run->window + NPAR_SLACK);
        if (!worker->window) return npar_fail(worker->runner, NPAR_NO_MEMORY, 0, 0);
        if (!span_pays(&c)) {
            if (!probe(worker, &c)) return false;
            c = gather(worker, wants, count);
        }
        if (span_pays(&c)) {
            if (!fetch_span(worker, &c)) return false;
            continue;
        }
        for (int64_t i = 0; i < c.count; i++)
            if (!fetch_lines(worker, &wants[i], c.window)) return false;
    }
    return true;
}
