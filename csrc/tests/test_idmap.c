#undef NDEBUG
#include <assert.h>
#include <stdlib.h>

#include "core/idmap.h"

/* Fills a map with the keys first, first + step, ... and returns its longest run of used slots. */
static size_t fill(size_t keys, uint64_t first, uint64_t step) {
    size_t count = npar_idmap_slots(keys);
    npar_idmap_slot *slots = malloc(count * sizeof *slots);
    assert(slots && count > keys);
    npar_idmap map = npar_idmap_over(slots, count);
    for (size_t i = 0; i < keys; i++) {
        int64_t added = npar_idmap_intern(&map, first + i * step, (int64_t)i);
        assert(added == (int64_t)i);
    }
    for (size_t i = 0; i < keys; i++) {
        int64_t found = npar_idmap_intern(&map, first + i * step, INT64_MAX);
        assert(found == (int64_t)i);
    }
    size_t used = 0, run = 0, longest = 0;
    for (size_t i = 0; i < count; i++) {
        run = slots[i].index < 0 ? 0 : run + 1;
        used += run > 0;
        if (run > longest) longest = run;
    }
    assert(used == keys);
    free(slots);
    return longest;
}

int main(void) {
    /* Every small size, so that probes wrap around the end, with the keys 0 and all ones among them. */
    for (size_t keys = 0; keys < 130; keys++) fill(keys, UINT64_MAX, 1);
    /* Keys of any alignment spread out, which keeps the time linear. */
    for (int shift = 0; shift <= 50; shift++) {
        size_t longest = fill(8192, 0, UINT64_C(1) << shift);
        assert(longest < 100);
    }
    assert(npar_idmap_slots(SIZE_MAX) == 0 && npar_idmap_slots(SIZE_MAX / 16) == 0);
    return 0;
}
