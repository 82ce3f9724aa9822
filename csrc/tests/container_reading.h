/* Reads any bytes as an archive and as a header, and touches all that comes back. For tests and fuzzers. */
#ifndef NPAR_CONTAINER_READING_H
#define NPAR_CONTAINER_READING_H

#undef NDEBUG
#include <assert.h>
#include <stdlib.h>

#include "core/archive.h"
#include "core/crc32.h"
#include "core/header.h"

enum { MOST_FETCHES = 16 };

/* Every run of bytes that the reader gets is an allocation of its own, so that a sanitizer sees its edges. */
typedef struct {
    npar_bytes all;
    char *given[MOST_FETCHES];
    int count;
} lender;

static inline const char *lend(void *context, const npar_stretch *stretches, int64_t count) {
    lender *self = context;
    int64_t size = 0;
    for (int64_t i = 0; i < count; i++) size += stretches[i].size;
    assert(self->count < MOST_FETCHES);
    char *joined = self->given[self->count++] = malloc((size_t)size + !size);
    for (int64_t i = 0, at = 0; i < count; at += stretches[i++].size) {
        assert(stretches[i].offset >= 0 && stretches[i].offset + stretches[i].size <= self->all.size);
        memcpy(joined + at, self->all.data + stretches[i].offset, (size_t)stretches[i].size);
    }
    return joined;
}

typedef struct {
    npar_verdict verdict;
    int64_t pickle_size, storages;
} archive_reading;

static inline archive_reading read_as_archive(const char *data, int64_t size, int64_t peek) {
    lender source = {.all = {data, size}};
    peek = peek < size ? peek : size;
    npar_bytes head = {lend(&source, &(npar_stretch){0, peek}, 1), peek};
    npar_bytes tail = {lend(&source, &(npar_stretch){size - peek, peek}, 1), peek};
    npar_archive archive;
    npar_archive_read(&archive, &(npar_archive_source){size, head, tail, &source, lend});
    npar_bytes shown = archive.verdict == NPAR_SOUND ? archive.pickle : archive.culprit;
    (void)npar_crc32(shown.data, shown.size);
    for (int64_t i = 0; archive.verdict == NPAR_SOUND && i < archive.storage_count; i++) {
        npar_zip_member member = archive.storages[i];
        assert(member.offset >= 0 && member.size >= 0 && member.offset + member.size <= size);
        assert(!memcmp(member.name.data, "data/", 5));
    }
    npar_archive_free(&archive);
    while (source.count) free(source.given[--source.count]);
    return (archive_reading){archive.verdict, archive.pickle.size, archive.storage_count};
}

typedef struct {
    npar_header_status status;
    int64_t entries, forms, moved; /* the last of them, for `moved` */
} header_reading;

static inline header_reading read_as_header(const char *data, int64_t size) {
    npar_header header;
    header_reading reading = {.status = npar_header_fold(&header, data, size, 100)};
    const int64_t *row = header.rows.items;
    for (; reading.entries < header.rows.count / 16; reading.entries++, row += 2) {
        assert(row[0] >= 0 && row[0] <= reading.forms && row[1] >= 0);
        reading.forms += row[0] == reading.forms;
        reading.moved = row[1];
    }
    npar_header_free(&header);
    return reading;
}

#endif
