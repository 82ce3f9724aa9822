#undef NDEBUG
#include <assert.h>
#include <stdlib.h>

#include "core/nibbles.h"

/* Buffers of the exact size let the sanitizers see any access past them. */
int main(void) {
    for (int64_t count = 1; count <= 300; count++) {
        char *src = malloc((size_t)count), *dst = malloc(2 * (size_t)count);
        assert(src && dst);
        for (int64_t i = 0; i < count; i++) src[i] = (char)i;
        npar_unpack_nibbles(dst, src, count, "ABCDEFGHIJKLMNOP");
        for (int64_t i = 0; i < count; i++)
            assert(dst[2 * i] == 'A' + i % 16 && dst[2 * i + 1] == 'A' + i / 16 % 16);
        free(src);
        free(dst);
    }
    return 0;
}
