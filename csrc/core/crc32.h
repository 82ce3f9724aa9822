/* The CRC-32 of zip archives. Thread-safe. */
#ifndef NPAR_CRC32_H
#define NPAR_CRC32_H

#include <stdint.h>

uint32_t npar_crc32(const void *data, int64_t size);

/* The share, in the CRC of a whole, of a part that has `after` bytes behind it. The shares of all parts
 * combine by exclusive or, in any order. */
uint32_t npar_crc32_share(uint32_t part, int64_t after);

#endif
