/* Lays a job's moves out in the stream. */
#include "core/plan.h"

#include <stdlib.h>

#define LONGEST_STREAM ((int64_t)1 << 58)

static npar_dtype read_as(const npar_job *job, const npar_rect *rect) {
    return rect->factors >= 0 ? NPAR_BF16 : npar_rect_dtype(job, rect);
}

npar_dtype npar_move_dtype(const npar_job *job, const npar_move *move) {
    if (job->kind == NPAR_FILL || job->kind == NPAR_WRITE) return npar_rect_dtype(job, move->to);
    npar_dtype ours = read_as(job, move->from);
    /* Copies of a tensor in two types are equal if their values are. */
    npar_dtype theirs = move->to ? read_as(job, move->to) : ours;
    return theirs == ours ? ours : ours == NPAR_F64 || theirs == NPAR_F64 ? NPAR_F64 : NPAR_F32;
}

static bool converts(const npar_job *job, const npar_rect *rect, npar_dtype dtype) {
    return !rect || npar_rect_dtype(job, rect) == dtype ||
           (npar_rect_dtype(job, rect) >= NPAR_F64 && dtype >= NPAR_F64);
}

static bool place_in_files(npar_plan *plan) {
    const npar_job *job = plan->job;
    plan->extents = npar_sys_zeroed(job->files.count, sizeof *plan->extents);
    if (!plan->extents) return false;
    int64_t slot = 0, patch = 0;
    for (int64_t i = 0; i < job->files.count; i++) {
        const npar_file *file = &job->files.at[i];
        /* One position separates the files, so that an empty one has a place of its own. */
        npar_extent extent = {plan->bytes + i, plan->bytes + i + file->frame_size, slot, patch};
        for (; slot < extent.slot + file->slots; slot++) extent.end += job->slots.at[slot].size;
        patch += file->patches;
        plan->extents[i] = extent;
        plan->bytes += extent.end - extent.start;
    }
    npar_move *moves = plan->moves.items;
    for (int64_t i = 0; i < plan->moves.count; i++) {
        moves[i].place = npar_rect_grid(job, moves[i].to, moves[i].place.box);
        moves[i].place.start += plan->extents[job->stored.at[moves[i].to->stored].store].start;
    }
    return true;
}

static npar_code place_in_tensors(npar_plan *plan) {
    const npar_job *job = plan->job;
    struct span {
        int64_t start, size; /* of an element: the largest of the tensor's moves */
    } *spans = npar_sys_zeroed(job->tensors.count, sizeof *spans);
    if (!spans) return NPAR_NO_MEMORY;
    npar_move *moves = plan->moves.items;
    for (int64_t i = 0; i < plan->moves.count && plan->bytes < LONGEST_STREAM; i++) {
        int64_t size = moves[i].place.size = npar_dtype_size(npar_move_dtype(job, &moves[i]));
        plan->bytes += npar_box_area(moves[i].place.box) * size;
        if (moves[i].from)
            spans[moves[i].from->tensor].size = npar_max(spans[moves[i].from->tensor].size, size);
    }
    int64_t end = 0;
    for (int64_t i = 0; i < job->tensors.count && end < LONGEST_STREAM; i++) {
        spans[i].start = end;
        end += job->tensors.at[i].rows * job->tensors.at[i].cols * spans[i].size;
    }
    bool fits = end < LONGEST_STREAM && plan->bytes < LONGEST_STREAM;
    for (int64_t i = 0; fits && i < plan->moves.count; i++) {
        npar_grid *place = &moves[i].place;
        if (moves[i].from) {
            const npar_tensor *tensor = &job->tensors.at[moves[i].from->tensor];
            struct span span = spans[moves[i].from->tensor];
            npar_box whole = {0, 0, tensor->rows, tensor->cols};
            *place = npar_grid_narrow(
                (npar_grid){whole, span.start, tensor->cols * span.size, span.size, span.size}, place->box);
        } else {
            *place = (npar_grid){place->box, end, place->box.cols * place->size, place->size, place->size};
            end = npar_grid_end(*place);
        }
    }
    free(spans);
    return fits ? NPAR_DONE : NPAR_BAD_TABLE;
}

static int by_start(const void *left, const void *right) {
    const npar_move *a = left, *b = right;
    if (a->place.start != b->place.start) return npar_order(a->place.start, b->place.start);
    return a->to && b->to ? npar_order(a->to - b->to, 0) : 0;
}

static void count_wanted(const npar_job *job, const npar_rect *rect, npar_box box, int64_t *wanted) {
    int64_t own = job->stored.at[rect->stored].checksum;
    int64_t bytes = npar_box_area(box) * npar_dtype_size(npar_rect_dtype(job, rect));
    if (own >= 0) wanted[own] = npar_min(wanted[own] + bytes, LONGEST_STREAM);
    int64_t factors = rect->factors < 0 ? -1 : job->stored.at[job->factors.at[rect->factors].stored].checksum;
    if (factors >= 0) wanted[factors] = LONGEST_STREAM;
}

/* A CRC is not worth computing over a range of which the moves want only a part. */
static bool choose_checksums(npar_plan *plan) {
    const npar_job *job = plan->job;
    int64_t *wanted = npar_sys_zeroed(job->checksums.count, sizeof *wanted);
    plan->verified = npar_sys_zeroed(job->checksums.count, sizeof *plan->verified);
    bool ok = wanted && plan->verified,
         compares = job->kind == NPAR_COMPARE || job->kind == NPAR_CHECK_REPLICAS;
    const npar_move *moves = plan->moves.items;
    for (int64_t i = 0; ok && i < plan->moves.count; i++) {
        if (moves[i].from) count_wanted(job, moves[i].from, moves[i].place.box, wanted);
        if (compares) count_wanted(job, moves[i].to, moves[i].place.box, wanted);
    }
    for (int64_t i = 0; ok && i < job->checksums.count; i++)
        plan->verified[i] = wanted[i] >= job->checksums.at[i].size;
    free(wanted);
    return ok;
}

npar_result npar_plan_make(npar_plan *plan, const npar_job *job) {
    *plan = (npar_plan){.job = job};
    npar_result result = npar_job_check(job);
    if (!result.code) result = npar_plan_intersect(plan);
    if (result.code) return result;

    npar_move *moves = plan->moves.items;
    for (int64_t i = 0; i < plan->moves.count; i++) {
        npar_dtype dtype = npar_move_dtype(job, &moves[i]);
        if (!converts(job, moves[i].from, dtype) || !converts(job, moves[i].to, dtype))
            return npar_result_of(NPAR_BAD_TYPE, moves[i].from->tensor);
    }
    if (job->kind == NPAR_WRITE)
        result.code = place_in_files(plan) ? NPAR_DONE : NPAR_NO_MEMORY;
    else
        result.code = place_in_tensors(plan);
    if (result.code) return result;

    if (plan->moves.count) qsort(moves, (size_t)plan->moves.count, sizeof *moves, by_start);
    for (int64_t i = 0; i < plan->moves.count; i++)
        moves[i].reach = npar_max(i ? moves[i - 1].reach : 0, npar_grid_end(moves[i].place));
    return choose_checksums(plan) ? npar_plan_schedule(plan) : npar_result_of(NPAR_NO_MEMORY, 0);
}

void npar_plan_free(npar_plan *plan) {
    free(plan->moves.items);
    free(plan->bands.items);
    free(plan->tasks.items);
    free(plan->extents);
    free(plan->verified);
}
