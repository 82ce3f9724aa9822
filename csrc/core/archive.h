/* Finds the pickle and the storages in the zip archive that `torch.save` writes: stored members, with data
 * descriptors or ZIP64 or neither. Members are named as below the archive's top folder. */
#ifndef NPAR_ARCHIVE_H
#define NPAR_ARCHIVE_H

#include "core/pickle.h"

/* Both are also in neuronpar/formats/limits.py. */
enum { NPAR_DIRECTORY_BYTES = 100000000, NPAR_MEMBERS = 1000000 };
/* Past any file, and three of it add up without overflow. */
#define NPAR_LARGEST_ARCHIVE ((int64_t)1 << 61)

typedef struct {
    const char *data; /* borrowed */
    int64_t size;
} npar_bytes;

typedef struct {
    int64_t offset, size; /* from the archive's start */
} npar_stretch;

typedef struct {
    int64_t size;
    npar_bytes head, tail; /* its first and last bytes, which for one tensor are all that is needed */
    void *context;
    /* Other bytes inside the archive, joined. They must last as long as the result. Null ends the reading. */
    const char *(*fetch)(void *context, const npar_stretch *stretches, int64_t count);
} npar_archive_source;

typedef struct {
    npar_bytes name;
    int64_t offset, size; /* the offset is that of its header until it is located, and then of its data */
    int64_t stored_size;
    uint32_t crc; /* 0 if torch was told to skip it */
    uint16_t method, flags;
} npar_zip_member;

typedef struct {
    npar_bytes pickle;
    npar_zip_member *storages; /* those in `data/`, located, and sorted by name */
    int64_t storage_count;
    npar_list members;
    npar_verdict verdict; /* abandoned if `fetch` said so */
    char problem[160];    /* if it is malformed. A pair of braces stands for the culprit */
    npar_bytes culprit;   /* a member's name */
} npar_archive;

/* Whatever the verdict, free the result. */
void npar_archive_read(npar_archive *archive, const npar_archive_source *source);
void npar_archive_free(npar_archive *archive);

#endif
