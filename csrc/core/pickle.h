/* An interpreter of the binary pickle protocols. It imports and calls nothing, and builds a compact graph of
 * plain values and inert records. Its work and its memory are proportional to the pickle's size. */
#ifndef NPAR_PICKLE_H
#define NPAR_PICKLE_H

#include <stdbool.h>
#include <string.h>

#include "core/sys.h"

/* The first two are also in neuronpar/formats/limits.py. */
enum { NPAR_NESTING = 100, NPAR_KEY_WEIGHT = 1 << 16, NPAR_PICKLE_BYTES = 1 << 30 };

/* The index of a node or, with the top bit set, a whole number of 31 bits. */
typedef uint32_t npar_value;
#define NPAR_SMALL 0x80000000u
enum { NPAR_THE_NONE, NPAR_THE_FALSE, NPAR_THE_TRUE, NPAR_THE_EMPTY_TUPLE }; /* the first nodes */

/* Each comment says what the `first` and `second` of such a node are. */
typedef enum {
    NPAR_NONE,
    NPAR_BOOL,      /* nothing, and 0 or 1 */
    NPAR_INTEGER,   /* the low and the high half of an int64 */
    NPAR_LONG,      /* where its bytes are in the pickle, and how many: more than 8 */
    NPAR_FLOAT,     /* likewise */
    NPAR_TEXT,      /* likewise; UTF-8 that may have surrogates */
    NPAR_BYTES,     /* likewise */
    NPAR_LATIN1,    /* likewise: bytes, spelled as a text */
    NPAR_TUPLE,     /* where its items are among the cells, and how many */
    NPAR_FROZENSET, /* likewise, with any duplicates */
    NPAR_SET,       /* likewise */
    NPAR_LIST,      /* likewise */
    NPAR_DICT,      /* likewise: each key and its value. Of equal keys, the last counts */
    NPAR_GLOBAL,    /* the texts of its module and its name */
    NPAR_RECORD,    /* what was called, or none for a persistent id; and its state */
    NPAR_OPAQUE,    /* something that an observer made of a call */
} npar_kind;

typedef struct {
    uint32_t first, second;
    uint16_t kind, note; /* the note is the interpreter's own */
} npar_node;

typedef enum { NPAR_SOUND, NPAR_MALFORMED, NPAR_EXHAUSTED, NPAR_ABANDONED } npar_verdict;

typedef struct {
    const char *data; /* borrowed */
    int64_t size, at; /* after a run, `at` is the pickle's length */
    npar_list nodes, cells;
    npar_value root;
    npar_verdict verdict; /* exhausted if memory ran out, and abandoned if an observer said so */
    char problem[128];    /* if it is malformed */
} npar_pickle;

/* Hears of each step that has passed the checks, and so can build the same values. False ends the run. */
typedef struct {
    void *context;
    /* For each node in turn, but for records. A mutable one is still empty. */
    bool (*made)(void *context, npar_value value);
    /* For a new record. It may make that opaque, or replace `*value` with an earlier one. */
    bool (*called)(void *context, npar_value *value, npar_value arguments);
    /* To a list, set, dict or record. The graph does not keep a record's items. */
    bool (*added)(void *context, npar_value target, const npar_value *items, int64_t count, bool pairs);
    bool (*stated)(void *context, npar_value record, npar_value state);
} npar_observer;

/* Runs the pickle that `data` starts with. `observer` may be NULL. Whatever the verdict, free the result. */
void npar_pickle_run(npar_pickle *pickle, const char *data, int64_t size, const npar_observer *observer);
void npar_pickle_free(npar_pickle *pickle);

/* Only the first verdict counts. Both return false. */
__attribute__((format(printf, 2, 3))) bool npar_pickle_refuse(npar_pickle *pickle, const char *format, ...);
bool npar_pickle_damaged(npar_pickle *pickle);

/* Adds `count` items to a list and returns the first, or gives the verdict and returns NULL. */
static inline void *npar_pickle_extend(npar_pickle *pickle, npar_list *list, int64_t count,
                                       size_t item_size) {
    bool fits = list->items && count <= list->capacity - list->count;
    if (!fits && (list->count + count > INT32_MAX || !npar_list_reserve(list, count, item_size))) {
        if (!pickle->verdict) pickle->verdict = NPAR_EXHAUSTED;
        return NULL;
    }
    list->count += count;
    return (char *)list->items + (size_t)(list->count - count) * item_size;
}

static inline npar_node npar_node_of(const npar_pickle *pickle, npar_value value) {
    if (value & NPAR_SMALL) return (npar_node){.first = value ^ NPAR_SMALL, .kind = NPAR_INTEGER};
    return ((const npar_node *)pickle->nodes.items)[value];
}

static inline npar_value npar_item_of(const npar_pickle *pickle, npar_node node, int64_t index) {
    return ((const npar_value *)pickle->cells.items)[node.first + index];
}

static inline int64_t npar_integer_of(npar_node node) {
    return (int64_t)((uint64_t)node.second << 32 | node.first);
}

static inline bool npar_is_sequence(npar_node node) {
    return node.kind == NPAR_TUPLE || node.kind == NPAR_LIST;
}

static inline bool npar_is_text(const npar_pickle *pickle, npar_value value, const char *text) {
    npar_node node = npar_node_of(pickle, value);
    return node.kind == NPAR_TEXT && node.second == strlen(text) &&
           !memcmp(pickle->data + node.first, text, strlen(text));
}

#endif
