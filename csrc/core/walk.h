/* Runs the matrix kernels over views of any rank, on as many threads as the size deserves. */
#ifndef NPAR_WALK_H
#define NPAR_WALK_H

#include "core/view.h"

/* Two views of one shape. A walk reorders their axes in place. */
typedef struct {
    npar_view dst, src;
} npar_pair;

/* A long walk calls `keep_going` on the calling thread every few tens of milliseconds, and stops part way
 * once it answers false. It may be NULL. */
typedef struct {
    bool (*keep_going)(void *arg);
    void *arg;
} npar_poll;

/* Each pair's types are equal or both floating point, and no destination overlaps itself or any other view.
 */
void npar_walk_copy(npar_pair *pairs, int64_t count, npar_poll poll);

/* Whether both views, whose elements are of one size, hold the same bits. */
bool npar_walk_equal(npar_pair *pair, npar_poll poll);

/* The share of a fingerprint held by `box`, which lies at `offset` in a countable tensor of `shape`. */
uint64_t npar_walk_fingerprint(const npar_view *box, const int64_t *offset, const int64_t *shape,
                               npar_poll poll);

#endif
