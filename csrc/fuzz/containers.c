/* The readers of zip archives and of safetensors headers, on any bytes. */
#include "tests/container_reading.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *text = (const char *)data;
    archive_reading near = read_as_archive(text, (int64_t)size, 64),
                    far = read_as_archive(text, (int64_t)size, 4096);
    assert(near.verdict <= NPAR_MALFORMED && near.verdict == far.verdict && near.storages == far.storages);
    assert(read_as_header(text, (int64_t)size).status != NPAR_HEADER_EXHAUSTED);
    if (size > 8) assert(read_as_header(text + 8, (int64_t)size - 8).status != NPAR_HEADER_EXHAUSTED);
    return 0;
}
