/* Weights of four bits, two to a byte with the first in the low half. */
#ifndef NPAR_NIBBLES_H
#define NPAR_NIBBLES_H

#include <stdint.h>

/* How many bytes hold `count` nibbles, from nibble `first` on. That is never more than `count`. */
static inline int64_t npar_packed_bytes(int64_t first, int64_t count) {
    return count ? (first + count + 1) / 2 - first / 2 : 0;
}

/* Those bytes lie at the end of the `count` at `data`. Replaces all with each nibble's byte of the 16
 * `codes`. */
void npar_unpack_nibbles(char *data, int64_t first, int64_t count, const char *codes);

#endif
