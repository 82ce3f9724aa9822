/* Small whole numbers, which every type holds exactly, at either edge of readable memory. */
#include <math.h>

#include "core/measure.h"
#include "tests/fixtures.h"

enum { MOST = 2100 };

static npar_matrix placed(arena memory, bool at_end, npar_dtype dtype, float *values, int64_t count) {
    int64_t size = npar_dtype_size(dtype);
    npar_matrix row = {at_end ? memory.end - count * size : memory.start, count * size, size, dtype};
    npar_matrix_copy(&row, &(npar_matrix){(char *)values, 0, sizeof *values, NPAR_F32}, 1, count, false);
    return row;
}

int main(void) {
    arena one = guarded(MOST * sizeof(double)), other = guarded(MOST * sizeof(double));
    static float values[MOST];
    for (int round = 0; round < 600; round++) {
        npar_dtype dtype = (npar_dtype)(NPAR_F64 + round % (NPAR_DTYPE_COUNT - NPAR_F64));
        int64_t count = 1 + below(round < 300 ? 20 : MOST), odd = below(count);
        bool at_end = below(2);
        npar_box box = {3, 5, 1, count}, first;
        double squares = 0, most = 0;
        for (int64_t i = 0; i < count; i++) {
            values[i] = i == odd ? -2 : (float)below(8);
            squares += values[i] * values[i];
            most = i ? fmax(most, values[i]) : values[i];
        }
        npar_matrix b = placed(one, at_end, dtype, values, count);
        npar_measures found = {0};
        REQUIRE(npar_measure_values(&found, b, box, &first) == 0);
        REQUIRE(found.least == -2 && found.most == most && found.squares == squares && found.finite == count);

        values[odd] = 4;
        npar_matrix a = placed(other, at_end, dtype, values, count);
        REQUIRE(npar_measure_distance(&found, a, b, box, (npar_tolerance){2, 2}, &first) == 0);
        REQUIRE(npar_measure_distance(&found, a, b, box, (npar_tolerance){2, 1}, &first) == 1);
        REQUIRE(first.row == 3 && first.col == 5 + odd && found.absolute == 6 && found.relative == 3);

        values[odd] = NAN;
        a = placed(other, at_end, dtype, values, count);
        found = (npar_measures){0};
        REQUIRE(npar_measure_values(&found, a, box, &first) == 1);
        REQUIRE(first.col == 5 + odd && found.nans == 1 && found.finite == count - 1);
    }
    return 0;
}
