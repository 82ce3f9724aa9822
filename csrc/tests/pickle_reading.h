/* Reads a pickle as the binding does, and touches all that the binding would. For the tests and the fuzzer.
 */
#ifndef NPAR_PICKLE_READING_H
#define NPAR_PICKLE_READING_H

#undef NDEBUG
#include <assert.h>

#include "core/metadata.h"

typedef struct {
    npar_verdict verdict;
    int64_t chunks, rows;
} reading;

typedef struct {
    npar_pickle pickle;
    int64_t heard; /* nodes */
} witness;

static void check_known(const witness *self, npar_value value) {
    assert(value & NPAR_SMALL || value < self->heard);
}

static bool made(void *context, npar_value value) {
    witness *self = context;
    npar_node node = npar_node_of(&self->pickle, value);
    if (node.kind >= NPAR_LONG && node.kind <= NPAR_LATIN1)
        assert((int64_t)node.first + node.second <= self->pickle.size);
    if (node.kind >= NPAR_TUPLE && node.kind <= NPAR_DICT)
        for (int64_t i = 0; i < node.second; i++) check_known(self, npar_item_of(&self->pickle, node, i));
    assert(value == self->heard++);
    return true;
}

/* Takes a call with one argument for that, and one with three for something of its own. */
static bool called(void *context, npar_value *value, npar_value arguments) {
    witness *self = context;
    npar_node given = npar_node_of(&self->pickle, arguments);
    assert(given.kind == NPAR_TUPLE && *value == self->heard++);
    if (given.second == 3) ((npar_node *)self->pickle.nodes.items)[*value].kind = NPAR_OPAQUE;
    if (given.second == 1) *value = npar_item_of(&self->pickle, given, 0);
    return true;
}

static bool added(void *context, npar_value target, const npar_value *items, int64_t count, bool pairs) {
    const witness *self = context;
    npar_kind kind = npar_node_of(&self->pickle, target).kind;
    assert(kind == NPAR_RECORD || (pairs ? kind == NPAR_DICT : kind == NPAR_LIST || kind == NPAR_SET));
    assert(!pairs || count % 2 == 0);
    for (int64_t i = 0; i < count; i++) check_known(self, items[i]);
    return true;
}

static bool stated(void *context, npar_value record, npar_value state) {
    const witness *self = context;
    assert(npar_node_of(&self->pickle, record).kind == NPAR_RECORD);
    check_known(self, state);
    return true;
}

static int64_t count_rows(npar_list table) {
    int64_t row[NPAR_LONGEST_ROW], rows = 0;
    for (const char *at = table.items; table.count && at < (char *)table.items + table.count; rows++)
        assert(npar_read_row(&at, (char *)table.items + table.count, row) >= 0);
    return rows;
}

static reading read_all(const char *data, int64_t size) {
    witness self = {.heard = 0};
    npar_pickle *pickle = &self.pickle;
    npar_pickle_run(pickle, data, size, &(npar_observer){&self, made, called, added, stated});
    if (pickle->verdict == NPAR_SOUND) check_known(&self, pickle->root);
    npar_pickle_free(pickle);
    if (pickle->verdict == NPAR_EXHAUSTED) return (reading){.verdict = NPAR_EXHAUSTED};

    npar_metadata metadata = {.last_file = -1};
    npar_pickle_run(pickle, data, size, NULL);
    if (pickle->verdict == NPAR_SOUND) npar_metadata_read(&metadata, pickle);
    reading result = {.verdict = pickle->verdict};
    for (int64_t i = 0; i < metadata.texts.count && result.verdict == NPAR_SOUND; i++) {
        const npar_text *text = (npar_text *)metadata.texts.items + i;
        int64_t tensor = count_rows(text->tensor), places = count_rows(text->places);
        assert(text->start + text->size <= size && places % 2 == 0 &&
               (!tensor || tensor == 2 + 2 * text->chunks));
        result.chunks += text->chunks;
        result.rows += tensor + places + count_rows(text->path);
    }
    npar_metadata_free(&metadata);
    npar_pickle_free(pickle);
    return result;
}

#endif
