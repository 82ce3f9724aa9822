/* A run of elements is widened to float32 and measured in the baseline's vectors. A run of float64, or one
 * that turns out to have an element amiss which must be found or told apart, goes element by element. */
#include "core/measure.h"

#include <float.h>
#include <math.h>

#include "core/scalar.h"

enum { RUN = 1024, LANES = 4 };

typedef float floats __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t masks __attribute__((vector_size(LANES * sizeof(float))));
typedef double doubles __attribute__((vector_size(LANES * sizeof(double))));

static double larger(double a, double b) { return a > b ? a : b; }
static floats magnitude(floats x) { return (floats)((masks)x & INT32_MAX); }

static floats lanewise_larger(floats a, floats b) {
    for (int i = 0; i < LANES; i++) a[i] = b[i] > a[i] ? b[i] : a[i];
    return a;
}

void npar_measures_add(npar_measures *total, const npar_measures *part) {
    total->absolute = larger(total->absolute, part->absolute);
    total->relative = larger(total->relative, part->relative);
    if (part->finite) {
        total->least = total->finite ? -larger(-total->least, -part->least) : part->least;
        total->most = total->finite ? larger(total->most, part->most) : part->most;
    }
    total->squares += part->squares;
    total->finite += part->finite;
    total->nans += part->nans;
    total->infinities += part->infinities;
    total->unexplained += part->unexplained;
}

npar_tolerance npar_rounding(npar_dtype a, npar_dtype b) {
    /* Half a unit in the last place. float16's smallest numbers are evenly spaced. */
    static const npar_tolerance half_unit[NPAR_DTYPE_COUNT] = {[NPAR_BF16] = {0x1p-8, 0},
                                                               [NPAR_F16] = {0x1p-11, 0x1p-25}};
    return (npar_tolerance){(1 + half_unit[a].rtol) * (1 + half_unit[b].rtol) - 1,
                            half_unit[a].atol + half_unit[b].atol};
}

static double value_at(const char *row, npar_dtype dtype, int64_t col) {
    if (dtype != NPAR_F64) return npar_load_float(row + col * npar_dtype_size(dtype), dtype);
    double value;
    memcpy(&value, row + col * (int64_t)sizeof value, sizeof value);
    return value;
}

static void widen(floats *out, const char *row, npar_dtype dtype, int64_t count) {
    npar_matrix from = {(char *)row, 0, npar_dtype_size(dtype), dtype};
    npar_matrix_copy(&(npar_matrix){(char *)out, 0, sizeof(float), NPAR_F32}, &from, 1, count, false);
}

/* Returns how many are not close, or -1 if a difference is not finite. */
static int64_t distance_in_vectors(npar_measures *out, const char *a, const char *b, npar_dtype dtype,
                                   int64_t count, npar_tolerance tolerance) {
    floats x[RUN / LANES], y[RUN / LANES], absolute = {0}, relative = {0};
    masks far = {0}, finite = ~far;
    widen(x, a, dtype, count);
    widen(y, b, dtype, count);
    for (int64_t i = 0; i < count / LANES; i++) {
        floats gap = magnitude(x[i] - y[i]), size = magnitude(y[i]);
        finite &= gap <= FLT_MAX;
        far -= gap > (float)tolerance.atol + (float)tolerance.rtol * size;
        absolute = lanewise_larger(absolute, gap);
        relative = lanewise_larger(relative, gap / size); /* which passes over 0 / 0 */
    }
    if (!(finite[0] & finite[1] & finite[2] & finite[3])) return -1;
    for (int i = 0; i < LANES; i++)
        npar_measures_add(out, &(npar_measures){.absolute = absolute[i], .relative = relative[i]});
    return (int64_t)far[0] + far[1] + far[2] + far[3];
}

/* In the arithmetic of the vectors, unless the type is float64. */
static bool is_far(npar_measures *out, double a, double b, bool wide, npar_tolerance tolerance) {
    if (a == b) return false;
    if (isnan(a) && isnan(b)) {
        out->nans++;
        return true;
    }
    double gap = wide ? fabs(a - b) : fabsf((float)a - (float)b);
    if (!isfinite(gap)) {
        out->absolute = out->relative = INFINITY;
        return true;
    }
    out->absolute = larger(out->absolute, gap);
    out->relative = larger(out->relative, wide ? gap / fabs(b) : (float)gap / fabsf((float)b));
    return gap > (wide ? tolerance.atol + tolerance.rtol * fabs(b)
                       : (float)tolerance.atol + (float)tolerance.rtol * fabsf((float)b));
}

int64_t npar_measure_distance(npar_measures *out, npar_matrix a, npar_matrix b, npar_box box,
                              npar_tolerance tolerance, npar_box *first) {
    int64_t amiss = 0, size = npar_dtype_size(a.dtype);
    bool wide = a.dtype == NPAR_F64;
    for (int64_t row = 0; row < box.rows; row++) {
        const char *x = a.data + row * a.row_stride, *y = b.data + row * b.row_stride;
        for (int64_t col = 0, count; col < box.cols; col += count) {
            count = npar_min(RUN, box.cols - col);
            if (count >= LANES && !wide) {
                count -= count % LANES;
                int64_t far =
                    distance_in_vectors(out, x + col * size, y + col * size, a.dtype, count, tolerance);
                if (far == 0 || (far > 0 && amiss)) {
                    amiss += far;
                    continue;
                }
            }
            for (int64_t at = col; at < col + count; at++)
                if (is_far(out, value_at(x, a.dtype, at), value_at(y, a.dtype, at), wide, tolerance) &&
                    !amiss++)
                    *first = (npar_box){box.row + row, box.col + at, 1, 1};
        }
    }
    return amiss;
}

/* False, with nothing added, if an element is not finite. */
static bool values_in_vectors(npar_measures *out, const char *a, npar_dtype dtype, int64_t count) {
    floats x[RUN / LANES];
    widen(x, a, dtype, count);
    floats most = x[0], negated_least = -x[0];
    doubles squares = {0};
    for (int64_t i = 0; i < count / LANES; i++) {
        doubles value = __builtin_convertvector(x[i], doubles);
        squares += value * value;
        most = lanewise_larger(most, x[i]);
        negated_least = lanewise_larger(negated_least, -x[i]);
    }
    if (!isfinite(squares[0] + squares[1] + squares[2] + squares[3])) return false;
    for (int i = 0; i < LANES; i++)
        npar_measures_add(out, &(npar_measures){.least = -negated_least[i],
                                                .most = most[i],
                                                .squares = squares[i],
                                                .finite = count / LANES});
    return true;
}

int64_t npar_measure_values(npar_measures *out, npar_matrix a, npar_box box, npar_box *first) {
    int64_t amiss = 0;
    for (int64_t row = 0; row < box.rows; row++) {
        const char *x = a.data + row * a.row_stride;
        for (int64_t col = 0, count; col < box.cols; col += count) {
            count = npar_min(RUN, box.cols - col);
            if (count >= LANES && a.dtype != NPAR_F64) {
                count -= count % LANES;
                if (values_in_vectors(out, x + col * npar_dtype_size(a.dtype), a.dtype, count)) continue;
            }
            for (int64_t at = col; at < col + count; at++) {
                double value = value_at(x, a.dtype, at);
                if (isfinite(value)) {
                    npar_measures_add(
                        out, &(npar_measures){
                                 .least = value, .most = value, .squares = value * value, .finite = 1});
                    continue;
                }
                (*(isnan(value) ? &out->nans : &out->infinities))++;
                if (!amiss++) *first = (npar_box){box.row + row, box.col + at, 1, 1};
            }
        }
    }
    return amiss;
}
