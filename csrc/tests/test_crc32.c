/* Every variant of CRC-32 against the definition, a bit at a time. */
#undef NDEBUG
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "core/cpu.h"
#include "core/crc32.h"

static uint32_t by_definition(const uint8_t *data, int64_t size) {
    uint32_t crc = ~0u;
    for (int64_t i = 0; i < 8 * size; i++)
        crc = crc >> 1 ^ ((crc ^ data[i / 8] >> i % 8) & 1 ? 0xEDB88320u : 0);
    return ~crc;
}

int main(void) {
    enum { MOST = 1100 };
    uint8_t noise[MOST];
    for (uint32_t i = 0, state = 1; i < MOST; i++)
        noise[i] = (uint8_t)((state = state * 1664525 + 1013904223) >> 24);
    for (int64_t size = 1; size < MOST; size++) {
        /* The data ends with its allocation, so that a sanitizer sees any read past it. */
        uint8_t *block = malloc((size_t)(size + size % 7)),
                *data = memcpy(block + size % 7, noise, (size_t)size);
        uint32_t expected = by_definition(data, size);
        for (npar_cpu level = 0; level < NPAR_CPU_COUNT; level++)
            if (npar_cpu_use(level)) assert(npar_crc32(data, size) == expected);
        int64_t cut = size / 3;
        assert((npar_crc32_share(npar_crc32(data, cut), size - cut) ^ npar_crc32(data + cut, size - cut)) ==
               expected);
        free(block);
    }
    assert(npar_crc32("123456789", 9) == 0xCBF43926);
    assert(npar_crc32("", 0) == 0);
    /* x^(2^32) is x modulo the polynomial, which checks shares of more than 4 GiB. */
    assert(npar_crc32_share(0xCBF43926, (int64_t)5 << 32) == npar_crc32_share(0xCBF43926, 5));
    return 0;
}
