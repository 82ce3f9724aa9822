#include <string.h>

#include "core/nibbles.h"
#include "tests/fixtures.h"

int main(void) {
    const uint8_t *file = (uint8_t *)guarded(4096).start;
    arena memory = guarded(4096);
    for (npar_cpu level = 0; level < NPAR_CPU_COUNT; level++) {
        if (!npar_cpu_use(level)) continue;
        for (int64_t round = 0; round < 2400; round++) {
            int64_t count = round / 4, first = 2 * below(1000) + round % 2;
            int64_t bytes = npar_packed_bytes(first, count);
            char *data = round & 2 ? memory.start : memory.end - count;
            memcpy(data + count - bytes, file + first / 2, (size_t)bytes);
            npar_unpack_nibbles(data, first, count, "ABCDEFGHIJKLMNOP");
            for (int64_t i = first; i < first + count; i++)
                REQUIRE(data[i - first] == 'A' + (file[i / 2] >> i % 2 * 4 & 15));
        }
    }
    return 0;
}
