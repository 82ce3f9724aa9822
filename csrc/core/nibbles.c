#include "core/nibbles.h"

#include <string.h>

void npar_unpack_nibbles(char *restrict dst, const char *restrict src, int64_t count, const char *codes) {
    char pairs[256][2];
    for (int byte = 0; byte < 256; byte++) {
        pairs[byte][0] = codes[byte % NPAR_NIBBLE_CODES];
        pairs[byte][1] = codes[byte / NPAR_NIBBLE_CODES];
    }
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; i++) memcpy(dst + 2 * i, pairs[(uint8_t)src[i]], 2);
}
