#include "core/job.h"

#include <stdlib.h>

#include "core/sys.h"

/* Far above any real size, and low enough that a few such numbers can be added and multiplied by the size
 * of an element. */
#define HUGE_SIZE ((int64_t)1 << 52)

static bool below(int64_t value, int64_t stop) { return value >= 0 && value < stop; }
static bool optional(int64_t index, int64_t count) { return index == -1 || below(index, count); }
static bool within(int64_t start, int64_t size, int64_t whole) {
    return below(start, HUGE_SIZE) && below(size, HUGE_SIZE) && start + size <= whole;
}

static bool moderate(int64_t value) { return value > -HUGE_SIZE && value < HUGE_SIZE; }
static bool moderate_product(int64_t a, int64_t b) {
    int64_t product;
    return moderate(a) && moderate(b) && !__builtin_mul_overflow(a, b, &product) && moderate(product);
}

static bool grid_within(npar_grid grid, int64_t start, int64_t end) {
    return grid.row_stride >= 0 && grid.col_stride >= 0 && grid.start >= start && npar_grid_end(grid) <= end;
}

static bool stored_in_store(const npar_job *job, int64_t stored) {
    return below(stored, job->stored.count) && below(job->stored.at[stored].store, job->stores.count);
}

static bool grid_in_store(const npar_job *job, int64_t stored, npar_grid grid) {
    const npar_store *store = &job->stores.at[job->stored.at[stored].store];
    return store->kind == NPAR_IN_MEMORY || grid_within(grid, 0, store->size);
}

npar_grid npar_factors_grid(const npar_job *job, const npar_factors *factors, npar_box box) {
    const npar_stored *stored = &job->stored.at[factors->stored];
    int64_t row = (factors->row + box.row) / factors->block_rows;
    int64_t col = (factors->col + box.col) / factors->block_cols;
    int64_t rows = (factors->row + box.row + box.rows - 1) / factors->block_rows - row + 1;
    int64_t cols = (factors->col + box.col + box.cols - 1) / factors->block_cols - col + 1;
    return (npar_grid){{row, col, rows, cols},
                       stored->offset + row * factors->row_stride + col * factors->col_stride,
                       factors->row_stride,
                       factors->col_stride,
                       npar_dtype_size((npar_dtype)stored->dtype)};
}

static bool valid_factors(const npar_job *job, const npar_rect *rect) {
    if (rect->factors == -1) return true;
    if (!below(rect->factors, job->factors.count)) return false;
    const npar_factors *f = &job->factors.at[rect->factors];
    npar_box box = rect->box;
    if (!stored_in_store(job, f->stored)) return false;
    int64_t dtype = job->stored.at[f->stored].dtype;
    return (dtype >= NPAR_F64 || dtype == NPAR_RAW8) && npar_rect_dtype(job, rect) >= NPAR_F64 &&
           f->block_rows > 0 && f->block_cols > 0 && moderate(f->block_rows) && moderate(f->block_cols) &&
           moderate(f->row) && moderate(f->col) && f->row + box.row >= 0 && f->col + box.col >= 0 &&
           moderate_product(f->row + box.row + box.rows, f->row_stride) &&
           moderate_product(f->col + box.col + box.cols, f->col_stride) &&
           grid_in_store(job, f->stored, npar_factors_grid(job, f, box));
}

static bool valid_box(const npar_job *job, const npar_rect *rect, bool may_pad) {
    npar_box box = rect->box;
    if (box.rows < 1 || box.cols < 1 || !moderate_product(box.rows, box.cols)) return false;
    if (rect->tensor == -1) return may_pad && box.row == 0 && box.col == 0;
    return below(rect->tensor, job->tensors.count) &&
           within(box.row, box.rows, job->tensors.at[rect->tensor].rows) &&
           within(box.col, box.cols, job->tensors.at[rect->tensor].cols);
}

static bool valid_place(const npar_job *job, const npar_rect *rect) {
    return below(rect->stored, job->stored.count) && moderate(rect->start) &&
           moderate_product(rect->box.rows, rect->row_stride) &&
           moderate_product(rect->box.cols, rect->col_stride);
}

static bool valid_input(const npar_job *job, const npar_rect *rect) {
    return valid_box(job, rect, false) && valid_place(job, rect) && stored_in_store(job, rect->stored) &&
           grid_in_store(job, rect->stored, npar_rect_grid(job, rect, rect->box)) && valid_factors(job, rect);
}

static bool valid_target(const npar_job *job, const npar_rect *rect) {
    switch (job->kind) {
    case NPAR_FILL:
        return valid_box(job, rect, true) && valid_place(job, rect) && stored_in_store(job, rect->stored) &&
               npar_rect_in_memory(job, rect);
    case NPAR_WRITE:
        return valid_box(job, rect, true) && valid_place(job, rect);
    case NPAR_COMPARE:
        return valid_input(job, rect);
    default:
        return valid_box(job, rect, true);
    }
}

static bool valid_files(const npar_job *job) {
    int64_t slot = 0, patch = 0, total = 0;
    for (int64_t i = 0; i < job->files.count; i++) {
        const npar_file *file = &job->files.at[i];
        if (!within(slot, file->slots, job->slots.count) ||
            !within(patch, file->patches, job->patches.count) || !within(total, file->frame_size, HUGE_SIZE))
            return false;
        int64_t first = slot, data = 0, position = 0;
        for (; slot < first + file->slots; slot++) {
            const npar_slot *s = &job->slots.at[slot];
            if (!below(s->stored, job->stored.count) || s->position < position ||
                s->position > file->frame_size || !within(data, s->size, HUGE_SIZE))
                return false;
            const npar_stored *stored = &job->stored.at[s->stored];
            if (stored->store != i || stored->offset != s->position + data) return false;
            position = s->position;
            data += s->size;
        }
        position = 0;
        for (int64_t stop = patch + file->patches; patch < stop; patch++) {
            const npar_patch *p = &job->patches.at[patch];
            if (p->slot < first || p->slot >= slot || p->position < position ||
                p->position < job->slots.at[p->slot].position || !within(p->position, 4, file->frame_size))
                return false;
            position = p->position + 4;
        }
        total += file->frame_size + data;
    }
    return slot == job->slots.count && patch == job->patches.count && total < HUGE_SIZE;
}

static bool valid_tables(const npar_job *job) {
    const npar_sizes *sizes = &job->sizes;
    if (!below(job->kind, NPAR_JOB_KINDS) || sizes->tile < 16 || !below(sizes->large_tile, 1 << 30) ||
        sizes->large_tile < sizes->tile || sizes->open_files < 1 ||
        (job->kind != NPAR_WRITE && job->files.count))
        return false;
    for (int64_t i = 0; i < job->stores.count; i++) {
        const npar_store *store = &job->stores.at[i];
        if (store->packed && store->kind == NPAR_IN_MEMORY) return false;
        if (!below(store->kind, NPAR_STORE_KINDS) || !below(store->size, HUGE_SIZE) ||
            !below(store->gap, 1 << 30))
            return false;
    }
    for (int64_t i = 0; i < job->checksums.count; i++) {
        const npar_checksum *sum = &job->checksums.at[i];
        if (!below(sum->store, job->stores.count) || !within(sum->offset, sum->size, HUGE_SIZE)) return false;
    }
    for (int64_t i = 0; i < job->tensors.count; i++) {
        const npar_tensor *tensor = &job->tensors.at[i];
        if (tensor->rows < 0 || tensor->cols < 0 || !moderate_product(tensor->rows, tensor->cols))
            return false;
    }
    for (int64_t i = 0; i < job->stored.count; i++) {
        const npar_stored *stored = &job->stored.at[i];
        if (!below(stored->dtype, NPAR_DTYPE_COUNT) || !moderate(stored->offset) ||
            !optional(stored->checksum, job->checksums.count) ||
            (stored->checksum >= 0 && job->checksums.at[stored->checksum].store != stored->store))
            return false;
    }
    for (int64_t i = 0; i < job->sources.count; i++)
        if (!valid_input(job, &job->sources.at[i])) return false;
    for (int64_t i = 0; i < job->targets.count; i++)
        if (!valid_target(job, &job->targets.at[i])) return false;
    return valid_files(job);
}

/* Rects tile a slot exactly when the sum of x^position over their elements is the same polynomial as over
 * the slot's. That is tested at one point modulo a large prime, in a few products per rect, however the
 * rects interleave. */
#define PRIME (((uint64_t)1 << 61) - 1)
#define POINT ((uint64_t)0x0E3779B97F4A7C15)

static uint64_t plus(uint64_t a, uint64_t b) { return a + b >= PRIME ? a + b - PRIME : a + b; }

static uint64_t times(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return plus((uint64_t)product & PRIME, (uint64_t)(product >> 61));
}

static uint64_t power(int64_t exponent) {
    uint64_t result = 1;
    for (uint64_t x = POINT; exponent; exponent >>= 1, x = times(x, x))
        if (exponent & 1) result = times(result, x);
    return result;
}

/* 1 + x^stride + x^(2 stride) + ..., with `count` terms. */
static uint64_t series(int64_t count, int64_t stride) {
    uint64_t sum = 0, block = 1;
    for (uint64_t x = power(stride); count; count >>= 1, block = times(block, plus(1, x)), x = times(x, x))
        if (count & 1) sum = plus(times(sum, x), block);
    return sum;
}

static npar_result check_tiling(const npar_job *job) {
    struct tally {
        const npar_slot *slot;
        uint64_t sum, bytes;
    } *tallies = npar_sys_zeroed(job->stored.count, sizeof *tallies);
    if (!tallies) return npar_result_of(NPAR_NO_MEMORY, 0);
    int64_t bad = -1;
    for (int64_t i = 0; i < job->slots.count; i++) {
        struct tally *tally = &tallies[job->slots.at[i].stored];
        if (tally->slot) bad = job->slots.at[i].stored;
        tally->slot = &job->slots.at[i];
    }
    for (int64_t i = 0; i < job->targets.count && bad < 0; i++) {
        const npar_rect *rect = &job->targets.at[i];
        struct tally *tally = &tallies[rect->stored];
        int64_t offset = job->stored.at[rect->stored].offset;
        npar_grid grid = npar_rect_grid(job, rect, rect->box);
        if (!tally->slot || !grid_within(grid, offset, offset + tally->slot->size) ||
            !npar_lines_ordered(npar_grid_lines(grid), grid.size)) {
            bad = rect->stored;
            break;
        }
        uint64_t terms =
            times(series(grid.box.rows, grid.row_stride), series(grid.box.cols, grid.col_stride));
        tally->sum = plus(tally->sum, times(power(grid.start - offset), terms));
        tally->bytes += (uint64_t)(npar_box_area(grid.box) * grid.size);
    }
    for (int64_t i = 0; i < job->slots.count && bad < 0; i++) {
        const npar_slot *slot = &job->slots.at[i];
        int64_t size = npar_dtype_size((npar_dtype)job->stored.at[slot->stored].dtype);
        if (tallies[slot->stored].bytes != (uint64_t)slot->size ||
            tallies[slot->stored].sum != series(slot->size / size, size))
            bad = slot->stored;
    }
    free(tallies);
    return npar_result_of(bad < 0 ? NPAR_DONE : NPAR_BAD_TILING, bad);
}

npar_result npar_job_check(const npar_job *job) {
    if (!valid_tables(job)) return npar_result_of(NPAR_BAD_TABLE, 0);
    return job->kind == NPAR_WRITE ? check_tiling(job) : npar_result_of(NPAR_DONE, 0);
}
