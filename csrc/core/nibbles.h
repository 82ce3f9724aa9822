/* Weights of four bits, two to a byte with the first in the low half. */
#ifndef NPAR_NIBBLES_H
#define NPAR_NIBBLES_H

#include <stdint.h>

enum { NPAR_NIBBLE_CODES = 16 };

/* Writes two bytes for each of the `count` at `src`: the `codes` of its halves. The two must not overlap. */
void npar_unpack_nibbles(char *restrict dst, const char *restrict src, int64_t count, const char *codes);

#endif
