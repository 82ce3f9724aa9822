/* Folds the JSON header of a safetensors file, in which thousands of entries differ only in their name and
 * in where their data begins. What is left is short, and a JSON parser checks and reads it. */
#ifndef NPAR_HEADER_H
#define NPAR_HEADER_H

#include "core/sys.h"

typedef struct {
    /* Each is the items of a JSON array, with commas between them. A form is an entry's text with its
     * `data_offsets` moved to begin at 0, if they are two plain numbers in order. Most forms come once. */
    npar_list names, forms;
    npar_list rows; /* two int64 for each name: the index of its form, and how far its offsets were moved */
} npar_header;

typedef enum {
    NPAR_HEADER_FOLDED, /* the header is a JSON object if and only if the names and the forms are JSON */
    NPAR_HEADER_NO_OBJECT,
    NPAR_HEADER_TOO_LONG, /* it has over `most` entries */
    NPAR_HEADER_EXHAUSTED,
} npar_header_status;

/* Whatever the status, free the result. */
npar_header_status npar_header_fold(npar_header *header, const char *text, int64_t size, int64_t most);
void npar_header_free(npar_header *header);

#endif
