/* Numbers about the values of floating-point matrices, whose rows are dense. */
#ifndef NPAR_MEASURE_H
#define NPAR_MEASURE_H

#include "core/grid.h"
#include "core/matrix.h"

/* `a` is close to `b` if they are equal, or if |a - b| is finite and at most atol + rtol * |b|. */
typedef struct {
    double rtol, atol;
} npar_tolerance;

/* All zero before the first element. The layout is shared with neuronpar/plan/engine.py. */
typedef struct {
    double absolute, relative;        /* the largest |a - b| and |a - b| / |b|, or infinity for a lone NaN */
    double least, most, squares;      /* of the finite elements */
    int64_t finite, nans, infinities; /* in a comparison, `nans` are the NaNs that both sides have */
    int64_t unexplained; /* in a comparison of bits, the values further apart than npar_rounding */
} npar_measures;

/* How far apart one number can be once it is rounded to each of two types. Only those of 16 bits count. */
npar_tolerance npar_rounding(npar_dtype a, npar_dtype b);

void npar_measures_add(npar_measures *total, const npar_measures *part);

/* Each returns how many elements are amiss and, if any is, gives the box of the first. */
/* Amiss are those that are not close. Both matrices have one type. */
int64_t npar_measure_distance(npar_measures *out, npar_matrix a, npar_matrix b, npar_box box,
                              npar_tolerance tolerance, npar_box *first);
/* Amiss are NaNs and infinities. */
int64_t npar_measure_values(npar_measures *out, npar_matrix a, npar_box box, npar_box *first);

#endif
