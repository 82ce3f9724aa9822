/* A message as the words in which it differs from the previous one. Words have 1, 2 or 4 bytes, and are
 * compared by their bits.
 *
 * A message is cut into spans of NPAR_DELTA_SPAN bytes. Its delta is the message's fingerprint as uint64, a
 * uint16 for each span, and then each span's body. The uint16 counts the words that changed, and the body has
 * their positions as uint16 and then their values. Where that would save nothing, the count is
 * NPAR_DELTA_WHOLE and the body is the span itself. */
#ifndef NPAR_DELTA_H
#define NPAR_DELTA_H

#include <stdbool.h>
#include <stdint.h>

enum { NPAR_DELTA_SPAN = 8192, NPAR_DELTA_WHOLE = 0xFFFF };

typedef struct {
    char *data;
    int64_t bytes, word; /* `bytes` is a multiple of `word` */
} npar_message;

/* The most bytes that the delta of a message of `bytes` can have. */
int64_t npar_delta_room(int64_t bytes);

/* Writes the delta from `kept` to the message, and returns its length. With `update`, `kept` becomes the
 * message. No two of the three may overlap. */
int64_t npar_delta_find(char *delta, npar_message message, char *kept, bool update, int threads);

/* Changes the message in place by the delta at the start of `room` bytes, which may be anything. Returns the
 * delta's length, or 0 if it has none that fits. `exact` says whether the result has the delta's fingerprint;
 * if not, the message may have been changed all the same. */
int64_t npar_delta_apply(npar_message message, const char *delta, int64_t room, int threads, bool *exact);

#endif
