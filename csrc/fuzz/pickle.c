/* The pickle interpreter and the reader of `.metadata`, on any bytes. */
#include "tests/pickle_reading.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    assert(read_all((const char *)data, (int64_t)size).verdict <= NPAR_MALFORMED);
    return 0;
}
