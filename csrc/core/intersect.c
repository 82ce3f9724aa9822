/* Which source supplies each element of each target. */
#include <stdlib.h>

#include "core/plan.h"

typedef struct {
    const npar_rect *rect;
    npar_box box;  /* the rect's, or a part of it */
    int64_t reach; /* the furthest row end of this entry and those of its tensor before it */
} entry;

static bool add_entry(npar_list *index, const npar_rect *rect, npar_box box) {
    entry *added = npar_list_push(index, sizeof *added);
    if (added) *added = (entry){rect, box, 0};
    return added;
}

static int by_row(const void *left, const void *right) {
    const entry *a = left, *b = right;
    if (a->rect->tensor != b->rect->tensor) return npar_order(a->rect->tensor, b->rect->tensor);
    if (a->box.row != b->box.row) return npar_order(a->box.row, b->box.row);
    return a->rect != b->rect ? npar_order(a->rect - b->rect, 0) : npar_order(a->box.col, b->box.col);
}

static void sort_index(npar_list *index) {
    entry *entries = index->items;
    if (index->count) qsort(entries, (size_t)index->count, sizeof *entries, by_row);
    for (int64_t i = 0; i < index->count; i++) {
        bool follows = i && entries[i - 1].rect->tensor == entries[i].rect->tensor;
        entries[i].reach =
            npar_max(follows ? entries[i - 1].reach : 0, entries[i].box.row + entries[i].box.rows);
    }
}

typedef struct {
    const npar_list *index;
    int64_t tensor;
    npar_box box;
    int64_t next;
} search;

static search begin_search(const npar_list *index, int64_t tensor, npar_box box) {
    const entry *entries = index->items;
    int64_t low = 0, high = index->count;
    while (low < high) {
        int64_t middle = (low + high) / 2, own = entries[middle].rect->tensor;
        if (own < tensor || (own == tensor && entries[middle].reach <= box.row))
            low = middle + 1;
        else
            high = middle;
    }
    return (search){index, tensor, box, low};
}

/* The next rect that overlaps the box being searched for, or null. */
static const npar_rect *next_overlap(search *s, npar_box *common) {
    while (s->next < s->index->count) {
        const entry *e = (const entry *)s->index->items + s->next++;
        if (e->rect->tensor != s->tensor || e->box.row >= s->box.row + s->box.rows) break;
        if (npar_box_intersect(e->box, s->box, common)) return e->rect;
    }
    return NULL;
}

/* Takes `hole` out of the entries from `first` on. */
static bool punch(npar_list *index, int64_t first, npar_box hole) {
    for (int64_t i = index->count - 1; i >= first; i--) {
        entry *entries = index->items, old = entries[i];
        npar_box common, rest[4];
        if (!npar_box_intersect(old.box, hole, &common)) continue;
        entries[i] = entries[--index->count];
        for (int n = npar_box_subtract(old.box, common, rest); n--;)
            if (!add_entry(index, old.rect, rest[n])) return false;
    }
    return true;
}

/* Indexes, of each rect, what no earlier one holds. */
static bool index_primaries(npar_list *primaries, const npar_rect *rects, int64_t count) {
    npar_list all = {0};
    bool ok = true;
    for (int64_t i = 0; ok && i < count; i++)
        ok = rects[i].tensor < 0 || add_entry(&all, &rects[i], rects[i].box);
    sort_index(&all);
    for (int64_t i = 0; ok && i < count; i++) {
        if (rects[i].tensor < 0) continue;
        int64_t first = primaries->count;
        ok = add_entry(primaries, &rects[i], rects[i].box);
        search s = begin_search(&all, rects[i].tensor, rects[i].box);
        const npar_rect *other;
        for (npar_box common; ok && primaries->count > first && (other = next_overlap(&s, &common));)
            if (other < &rects[i]) ok = punch(primaries, first, common);
    }
    free(all.items);
    sort_index(primaries);
    return ok;
}

static bool same_bytes(const npar_job *job, const npar_rect *a, const npar_rect *b, npar_box box) {
    const npar_stored *x = &job->stored.at[a->stored], *y = &job->stored.at[b->stored];
    return x->store == y->store && x->dtype == y->dtype && a->factors == b->factors &&
           npar_rect_grid(job, a, box).start == npar_rect_grid(job, b, box).start &&
           (box.rows == 1 || a->row_stride == b->row_stride) &&
           (box.cols == 1 || a->col_stride == b->col_stride);
}

static bool add_move(npar_plan *plan, const npar_rect *from, const npar_rect *to, npar_box box) {
    npar_move *move = npar_list_push(&plan->moves, sizeof *move);
    if (move) *move = (npar_move){from, to, {.box = box}, 0};
    return move;
}

/* Adds the moves for a box of `to`. Returns how many of its elements have a source, or -1. */
static int64_t supply(npar_plan *plan, const npar_list *primaries, const npar_rect *to, npar_box box) {
    search s = begin_search(primaries, to->tensor, box);
    int64_t supplied = 0;
    const npar_rect *from;
    for (npar_box common; (from = next_overlap(&s, &common));) {
        supplied += npar_box_area(common);
        if (plan->job->kind == NPAR_CHECK_REPLICAS && same_bytes(plan->job, from, to, common)) continue;
        if (!add_move(plan, from, to, common)) return -1;
    }
    return supplied;
}

static npar_result supply_targets(npar_plan *plan, const npar_list *primaries) {
    for (int64_t i = 0; i < plan->job->targets.count; i++) {
        const npar_rect *to = &plan->job->targets.at[i];
        if (to->tensor < 0) {
            if (!add_move(plan, NULL, to, to->box)) return npar_result_of(NPAR_NO_MEMORY, 0);
            continue;
        }
        int64_t supplied = supply(plan, primaries, to, to->box);
        if (supplied < 0) return npar_result_of(NPAR_NO_MEMORY, 0);
        if (supplied < npar_box_area(to->box)) return npar_result_of(NPAR_NO_SOURCE, to->tensor);
    }
    return npar_result_of(NPAR_DONE, 0);
}

static bool pair_with_targets(npar_plan *plan, const npar_list *primaries) {
    npar_list theirs = {0};
    bool ok = index_primaries(&theirs, plan->job->targets.at, plan->job->targets.count);
    const entry *entries = theirs.items;
    for (int64_t i = 0; ok && i < theirs.count; i++)
        ok = supply(plan, primaries, entries[i].rect, entries[i].box) >= 0;
    free(theirs.items);
    return ok;
}

static bool pair_with_replicas(npar_plan *plan, const npar_list *primaries) {
    npar_list wanted = {0};
    bool ok = index_primaries(&wanted, plan->job->targets.at, plan->job->targets.count);
    for (int64_t i = 0; ok && i < plan->job->sources.count; i++) {
        const npar_rect *rect = &plan->job->sources.at[i];
        search s = begin_search(&wanted, rect->tensor, rect->box);
        for (npar_box common; ok && next_overlap(&s, &common);)
            ok = supply(plan, primaries, rect, common) >= 0;
    }
    free(wanted.items);
    return ok;
}

static bool take_all(npar_plan *plan, const npar_list *primaries) {
    const entry *entries = primaries->items;
    for (int64_t i = 0; i < primaries->count; i++)
        if (!add_move(plan, entries[i].rect, NULL, entries[i].box)) return false;
    return true;
}

static npar_result done_if(bool allocated) {
    return npar_result_of(allocated ? NPAR_DONE : NPAR_NO_MEMORY, 0);
}

npar_result npar_plan_intersect(npar_plan *plan) {
    const npar_job *job = plan->job;
    npar_list primaries = {0};
    npar_result result;
    if (!index_primaries(&primaries, job->sources.at, job->sources.count))
        result = done_if(false);
    else if (job->kind == NPAR_COMPARE)
        result = done_if(pair_with_targets(plan, &primaries));
    else if (job->kind == NPAR_CHECK_REPLICAS)
        result = done_if(pair_with_replicas(plan, &primaries));
    else if (job->kind == NPAR_FINGERPRINT)
        result = done_if(take_all(plan, &primaries));
    else
        result = supply_targets(plan, &primaries);
    free(primaries.items);
    return result;
}

npar_result npar_plan_coverage(const npar_job *job, int64_t *elements) {
    npar_result result = npar_job_check(job);
    if (result.code) return result;
    npar_list primaries = {0};
    result = done_if(index_primaries(&primaries, job->sources.at, job->sources.count));
    const entry *entries = primaries.items;
    for (int64_t i = 0; i < job->tensors.count; i++) elements[i] = 0;
    for (int64_t i = 0; i < primaries.count; i++)
        elements[entries[i].rect->tensor] += npar_box_area(entries[i].box);
    free(primaries.items);
    return result;
}
