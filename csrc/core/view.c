#include "core/view.h"

#include <stddef.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_TERMS = 2 * (NPAR_MAX_RANK + 1) + 1, SEARCH_STEPS = 1 << 22, HUGE_PAGE_BYTES = 2 << 20 };
static const int64_t MAX_BYTES = INT64_MAX / 16;

bool npar_view_is_countable(const npar_view *view) {
    int64_t bytes = npar_dtype_size(view->dtype), span = 0, reach = 0;
    for (int axis = 0; axis < view->rank; axis++) {
        int64_t extent = view->shape[axis];
        if (extent < 0) return false;
        if (extent <= 1) continue;
        if (__builtin_mul_overflow(bytes, extent, &bytes) || bytes > MAX_BYTES) return false;
        if (__builtin_mul_overflow(view->strides[axis], extent, &reach)) return false;
        if (reach > MAX_BYTES || reach < -MAX_BYTES) return false;
        span += reach < 0 ? -reach : reach;
        if (span > MAX_BYTES) return false;
    }
    return true;
}

/* The distances step * n for n from 0 to most. */
typedef struct {
    int64_t step, most;
} term;

/* Keeps the terms in order of falling step. Returns their new number. */
static int add_term(term *terms, int count, term added) {
    int at = count;
    for (; at > 0 && terms[at - 1].step < added.step; at--) terms[at] = terms[at - 1];
    terms[at] = added;
    return count + 1;
}

static int add_axes(term *terms, int count, const npar_view *view) {
    for (int axis = 0; axis < view->rank; axis++) {
        int64_t stride = view->strides[axis];
        if (view->shape[axis] > 1)
            count = add_term(terms, count, (term){stride < 0 ? -stride : stride, view->shape[axis] - 1});
    }
    return count;
}

bool npar_view_overlaps_itself(const npar_view *view) {
    if (npar_view_count(view) == 0) return false;
    term terms[MAX_TERMS];
    int64_t span = npar_dtype_size(view->dtype);
    for (int i = add_axes(terms, 0, view) - 1; i >= 0; i--) {
        if (terms[i].step < span) return true;
        span += terms[i].step * terms[i].most;
    }
    return false;
}

static int64_t gcd(int64_t a, int64_t b) {
    while (b != 0) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Whether one distance from each term can add up to `target`, or the budget ran out. */
static bool can_reach(const term *terms, int count, int64_t target, int64_t *budget) {
    if (count == 0 || terms->step == 0) return target == 0;
    term first = *terms;
    for (; count > 1 && terms[1].step == first.step; terms++, count--) first.most += terms[1].most;

    /* The terms of small steps add at most `slack`, and those before them a multiple of `divisor`. */
    int64_t rest = 0, divisor = first.step;
    for (int i = 1; i < count; i++) rest += terms[i].step * terms[i].most;
    for (int64_t i = 1, slack = rest; i < count; slack -= terms[i].step * terms[i].most, i++) {
        if (target % divisor > slack) return false;
        divisor = gcd(divisor, terms[i].step);
    }
    int64_t least = target > rest ? (target - rest + first.step - 1) / first.step : 0;
    for (int64_t n = least; n <= first.most && n * first.step <= target; n++)
        if (--*budget < 0 || can_reach(terms + 1, count - 1, target - n * first.step, budget)) return true;
    return false;
}

typedef struct {
    uintptr_t first, last; /* bytes, both included */
} bounds;

static bounds bounds_of(const npar_view *view) {
    bounds result = {(uintptr_t)view->data,
                     (uintptr_t)view->data + (uintptr_t)npar_dtype_size(view->dtype) - 1};
    for (int axis = 0; axis < view->rank; axis++) {
        int64_t reach = view->strides[axis] * (view->shape[axis] - 1);
        *(reach < 0 ? &result.first : &result.last) += (uintptr_t)reach;
    }
    return result;
}

bool npar_views_overlap(const npar_view *a, const npar_view *b) {
    if (npar_view_count(a) == 0 || npar_view_count(b) == 0) return false;
    bounds of_a = bounds_of(a), of_b = bounds_of(b);
    if (of_a.last < of_b.first || of_b.last < of_a.first) return false;

    /* A shared byte is some distance up from a's first byte, and the rest of the way down from b's last. */
    term terms[MAX_TERMS];
    int count = add_axes(terms, add_axes(terms, 0, a), b);
    count = add_term(terms, count, (term){1, npar_dtype_size(a->dtype) + npar_dtype_size(b->dtype) - 2});
    int64_t budget = SEARCH_STEPS;
    return can_reach(terms, count, (int64_t)(of_b.last - of_a.first), &budget);
}

void npar_view_cut(npar_view *cut, const npar_view *view, int axis, int64_t groups, int64_t start,
                   int64_t length) {
    cut->data =
        length > 0 && npar_view_count(view) > 0 ? view->data + start * view->strides[axis] : view->data;
    cut->dtype = view->dtype;
    cut->rank = view->rank + 1;
    for (int i = 0; i < cut->rank; i++) {
        cut->shape[i] = view->shape[i - (i > axis)];
        cut->strides[i] = view->strides[i - (i > axis)];
    }
    cut->shape[axis] = groups;
    cut->strides[axis] *= view->shape[axis] / groups;
    cut->shape[axis + 1] = length;
}

void npar_view_advise_huge_pages(const npar_view *view) {
#ifdef MADV_HUGEPAGE
    uintptr_t bytes = (uintptr_t)npar_view_bytes(view);
    if (bytes < (uintptr_t)2 * HUGE_PAGE_BYTES) return;
    bounds range = bounds_of(view);
    if (range.last + 1 - range.first != bytes) return;
    uintptr_t start = range.first + -range.first % HUGE_PAGE_BYTES;
    uintptr_t length = (range.last + 1 - start) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    unsigned char resident = 0;
    if (mincore((void *)(start + length / 2), 1, &resident) == 0 && !(resident & 1))
        madvise((void *)start, length, MADV_HUGEPAGE);
#else
    (void)view;
#endif
}

void npar_view_advise_allocation(const npar_view *view) {
#ifdef MADV_HUGEPAGE
    size_t bytes = (size_t)npar_view_bytes(view),
           lead = (uintptr_t)view->data % (size_t)sysconf(_SC_PAGESIZE);
    if (bytes >= HUGE_PAGE_BYTES / 8) madvise(view->data - lead, lead + bytes, MADV_HUGEPAGE);
#else
    (void)view;
#endif
}
