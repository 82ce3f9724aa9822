/* A strided array of any rank, and what can be known about it without reading its elements. */
#ifndef NPAR_VIEW_H
#define NPAR_VIEW_H

#include <stdbool.h>

#include "core/dtype.h"

/* Callers' arrays have at most NPAR_MAX_RANK axes. A view has room for one more, as sharding splits one. */
enum { NPAR_MAX_RANK = 32 };

typedef struct {
    char *data;
    npar_dtype dtype;
    int rank;
    int64_t shape[NPAR_MAX_RANK + 1], strides[NPAR_MAX_RANK + 1]; /* strides in bytes, of any sign */
} npar_view;

/* Whether the elements' bytes, and the span that they lie in, can be counted with room to spare. The other
 * functions take that for granted. */
bool npar_view_is_countable(const npar_view *view);

/* Copies only the axes in use: assigning the whole struct is a large part of a small call. */
static inline void npar_view_assign(npar_view *view, const npar_view *from) {
    view->data = from->data;
    view->dtype = from->dtype;
    view->rank = from->rank;
    for (int axis = 0; axis < from->rank; axis++) {
        view->shape[axis] = from->shape[axis];
        view->strides[axis] = from->strides[axis];
    }
}

static inline int64_t npar_view_count(const npar_view *view) {
    int64_t count = 1;
    for (int axis = 0; axis < view->rank; axis++) count *= view->shape[axis];
    return count;
}

static inline int64_t npar_view_bytes(const npar_view *view) {
    return npar_view_count(view) * npar_dtype_size(view->dtype);
}

/* Both are exact for every view made by slicing and permuting. On contrived strides, where deciding would
 * take too long, they answer true. */
bool npar_view_overlaps_itself(const npar_view *view);
bool npar_views_overlap(const npar_view *a, const npar_view *b);

/* Sees `axis` as `groups` equal runs, and keeps `length` indices from `start` in each. The result has one
 * axis more than the view. */
void npar_view_cut(npar_view *cut, const npar_view *view, int axis, int64_t groups, int64_t start,
                   int64_t length);

/* Asks the OS for huge pages if the view covers, without gaps, a large range of memory that has never been
 * touched: faulting in small pages takes several times as long as filling them. The view must not overlap
 * itself. */
void npar_view_advise_huge_pages(const npar_view *view);

/* The same for all the pages that a new, contiguous allocation touches. Allocations that the system has put
 * side by side then share huge pages, even if none of them is large enough for one. */
void npar_view_advise_allocation(const npar_view *view);

#endif
