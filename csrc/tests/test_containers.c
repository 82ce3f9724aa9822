/* tests/formats compares the results with Python's. Here the sanitizers watch damaged input and failing
 * allocations. */
#include <errno.h>

#include "tests/container_reading.h"
#include "tests/fixtures.h"

static const char header[] =
    "{\"__metadata__\":{\"a\":\"\\\"}\"}, \"v\":{\"shape\":[2],\"data_offsets\":[0,8]},"
    "\"w\" : {\"shape\":[2],\"data_offsets\" : [ 8, 16 ]}} ";

typedef struct {
    char data[1024];
    int64_t size;
} text;

static void put(text *to, const char *data, int64_t size) {
    memcpy(to->data + to->size, data, (size_t)size);
    to->size += size;
}

static void put_number(text *to, uint64_t value, int size) {
    for (int i = 0; i < size; i++, value >>= 8) to->data[to->size++] = (char)value;
}

/* With ZIP64 fields for every size and offset. */
static text sample_archive(void) {
    const char *members[][2] = {
        {"t/data.pkl", "N."}, {"t/byteorder", "little"}, {"t/data/1", "xy"}, {"t/data/0", ""}};
    text archive = {0}, directory = {0};
    for (int i = 0; i < 4; i++) {
        int64_t named = (int64_t)strlen(members[i][0]), size = (int64_t)strlen(members[i][1]);
        put(&directory, "PK\1\2", 4);
        put_number(&directory, 0, 12);
        put_number(&directory, npar_crc32(members[i][1], size), 4);
        put_number(&directory, UINT64_MAX, 8);
        put_number(&directory, (uint64_t)named | 28 << 16, 14);
        put_number(&directory, UINT32_MAX, 4);
        put(&directory, members[i][0], named);
        put_number(&directory, 1 | 24 << 16, 4);
        for (int field = 0; field < 3; field++)
            put_number(&directory, (uint64_t)(field < 2 ? size : archive.size), 8);
        put(&archive, "PK\3\4", 4);
        put_number(&archive, 0, 22);
        put_number(&archive, (uint64_t)named, 4);
        put(&archive, members[i][0], named);
        put(&archive, members[i][1], size);
    }
    uint64_t start = (uint64_t)archive.size;
    put(&archive, directory.data, directory.size);
    put(&archive, "PK\6\6", 4);
    put_number(&archive, 0, 36);
    put_number(&archive, (uint64_t)directory.size, 8);
    put_number(&archive, start, 8);
    put(&archive, "PK\6\7\0\0\0\0", 8);
    put_number(&archive, start + (uint64_t)directory.size, 12);
    put(&archive, "PK\5\6", 4);
    put_number(&archive, 0, 18);
    return archive;
}

static const char *damaged(arena memory, const char *sample, int64_t size) {
    char *data = memcpy(memory.end - size, sample, (size_t)size);
    for (int64_t left = 1 + below(3); left > 0; left--)
        data[below(size)] = below(2) ? (char)noise() : sample[below(size)];
    return data;
}

static int until_fault;

static int fail_nth(npar_call call, size_t *size) {
    (void)call, (void)size;
    return --until_fault == 0 ? ENOMEM : 0;
}

int main(void) {
    text archive = sample_archive();
    int64_t length = sizeof header - 1;
    archive_reading sound = read_as_archive(archive.data, archive.size, 64);
    REQUIRE(sound.verdict == NPAR_SOUND && sound.pickle_size == 2 && sound.storages == 2);
    header_reading folded = read_as_header(header, length);
    REQUIRE(folded.status == NPAR_HEADER_FOLDED && folded.entries == 3 && folded.forms == 2 &&
            folded.moved == 8);

    arena memory = guarded(sizeof archive.data);
    for (int64_t size = 0; size < archive.size; size++)
        REQUIRE(read_as_archive(archive.data, size, 64).verdict == NPAR_MALFORMED);
    for (int64_t size = 0; size < length - 1; size++)
        REQUIRE(read_as_header(memcpy(memory.end - size, header, (size_t)size), size).status ==
                NPAR_HEADER_NO_OBJECT);
    for (int round = 0; round < 20000; round++) {
        const char *data = damaged(memory, archive.data, archive.size);
        REQUIRE(read_as_archive(data, archive.size, 4 + below(archive.size)).verdict <= NPAR_MALFORMED);
        REQUIRE(read_as_header(damaged(memory, header, length), length).status <= NPAR_HEADER_NO_OBJECT);
    }
    npar_sys_fault = fail_nth;
    for (int nth = 1; until_fault <= 0; nth++) {
        until_fault = nth;
        bool exhausted = read_as_archive(archive.data, archive.size, 64).verdict == NPAR_EXHAUSTED;
        exhausted |= read_as_header(header, length).status == NPAR_HEADER_EXHAUSTED;
        REQUIRE(exhausted == (until_fault <= 0));
    }
    return 0;
}
