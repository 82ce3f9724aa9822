#include "core/nibbles.h"

#include "core/kernels.h"

void npar_unpack_nibbles(char *data, int64_t first, int64_t count, const char *codes) {
    if (count == 0) return;
    const char *packed = data + count - npar_packed_bytes(first, count);
    int64_t odd = first % 2, pairs = (count - odd) / 2;
    if (odd) data[0] = codes[(uint8_t)packed[0] >> 4];
    npar_active_kernels()->unpack(data + odd, packed + odd, pairs, codes);
    if (odd + 2 * pairs < count) data[count - 1] = codes[data[count - 1] & 15];
}
