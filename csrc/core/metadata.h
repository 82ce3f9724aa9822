/* What the `.metadata` of torch.distributed.checkpoint says, checked and packed into tables.
 *
 * A table is a run of rows. A row is its length and then that many numbers, each in groups of seven bits, low
 * first, with the top bit set in all but the last. A text is given as its index among `texts`. */
#ifndef NPAR_METADATA_H
#define NPAR_METADATA_H

#include "core/pickle.h"

/* The first two are also in neuronpar/formats/limits.py. */
#define NPAR_TENSOR_BYTES ((int64_t)1 << 60)
enum { NPAR_STORED_RANK = 16, NPAR_LONGEST_ROW = NPAR_NESTING };

/* Each distinct text that is used, with what is known under it as a key. */
typedef struct {
    uint32_t start, size; /* in the pickle */
    uint32_t below[2];    /* for finding it */
    /* For a tensor: a row with the module and the name of its type, one with its shape, and then for each
     * chunk one with the offsets and one with the sizes. */
    npar_list tensor;
    int64_t chunks;
    /* For each item: a row with its offsets, or with -1 if it has none; and one with its file, start, size
     * and whether it is transformed. That is cut short where the file or a number is missing. */
    npar_list places;
    /* A row with the way through the saved dicts, if there is one: twice a text, or one more than twice an
     * index. */
    npar_list path;
} npar_text;

typedef struct {
    npar_list texts;
    npar_list keys;    /* of int64: the texts that name a tensor or an object, in order */
    int64_t last_file; /* a text, or -1 */
    int64_t culprit;   /* the text of the tensor that is malformed, or -1 */
} npar_metadata;

/* Reads a sound pickle, and leaves its verdict there. Whatever that is, free the result. */
void npar_metadata_read(npar_metadata *metadata, npar_pickle *pickle);
void npar_metadata_free(npar_metadata *metadata);

/* Reads the row at `*at` and moves on. Returns its length, or -1 if there is no whole row before `end`. */
int npar_read_row(const char **at, const char *end, int64_t row[NPAR_LONGEST_ROW]);

#endif
