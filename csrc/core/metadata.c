#include "core/metadata.h"

#include <stdlib.h>

/* Each byte of the pickle pays for so many steps and numbers, which shared parts could otherwise multiply. */
enum { CREDIT_PER_BYTE = 8, FREE_CREDIT = 1 << 20, NUMBER_BYTES = 10 };

typedef struct {
    npar_metadata *out;
    npar_pickle *pickle;
    uint32_t *text_of; /* for each node, one more than its index among the texts, once that is known */
    int64_t credit;
} reader;

static npar_node node_of(const reader *r, npar_value value) { return npar_node_of(r->pickle, value); }
static npar_value item_of(const reader *r, npar_node node, int64_t i) {
    return npar_item_of(r->pickle, node, i);
}
static npar_text *text_at(const reader *r, int64_t text) { return (npar_text *)r->out->texts.items + text; }

static bool spend(reader *r, int64_t count) {
    r->credit -= count;
    return r->credit >= 0 || npar_pickle_refuse(r->pickle, "it repeats its parts too often");
}

/* ---- Rows ---- */

static char *write_number(char *at, uint64_t number) {
    for (; number >= 0x80; number >>= 7) *at++ = (char)(number | 0x80);
    *at++ = (char)number;
    return at;
}

static bool write_row(reader *r, npar_list *table, const int64_t *row, int64_t length) {
    char *at = spend(r, length) ? npar_pickle_extend(r->pickle, table, (1 + length) * NUMBER_BYTES, 1) : NULL;
    if (!at) return false;
    at = write_number(at, (uint64_t)length);
    for (int64_t i = 0; i < length; i++) at = write_number(at, (uint64_t)row[i]);
    table->count = at - (char *)table->items;
    return true;
}

static bool read_number(const char **at, const char *end, int64_t *number) {
    uint64_t sum = 0;
    for (int shift = 0; *at < end && shift < 64; shift += 7) {
        uint8_t byte = (uint8_t)*(*at)++;
        sum |= (uint64_t)(byte & 0x7F) << shift;
        *number = (int64_t)sum;
        if (byte < 0x80) return true;
    }
    return false;
}

int npar_read_row(const char **at, const char *end, int64_t row[NPAR_LONGEST_ROW]) {
    int64_t length = 0;
    if (!read_number(at, end, &length) || length < 0 || length > NPAR_LONGEST_ROW) return -1;
    for (int64_t i = 0; i < length; i++)
        if (!read_number(at, end, &row[i])) return -1;
    return (int)length;
}

/* Checks a shape or offsets, and writes them as a row. */
static bool write_counts(reader *r, npar_list *table, npar_value value, const char *what) {
    npar_node node = node_of(r, value);
    int64_t row[NPAR_STORED_RANK];
    if (!npar_is_sequence(node))
        return npar_pickle_refuse(r->pickle, "its %s is not a list of numbers", what);
    if (node.second > NPAR_STORED_RANK)
        return npar_pickle_refuse(r->pickle, "its %s has %u axes, and the limit is %d", what, node.second,
                                  NPAR_STORED_RANK);
    for (int64_t i = 0; i < node.second; i++) {
        npar_node count = node_of(r, item_of(r, node, i));
        row[i] = count.kind == NPAR_INTEGER ? npar_integer_of(count) : -1;
        if (row[i] < 0 || row[i] > NPAR_TENSOR_BYTES)
            return npar_pickle_refuse(r->pickle, "its %s must hold whole numbers from 0 to %lld", what,
                                      (long long)NPAR_TENSOR_BYTES);
    }
    return write_row(r, table, row, node.second);
}

/* ---- Texts and fields ---- */

static uint64_t hash_of(const char *text, int64_t size) {
    uint64_t hash = (uint64_t)size;
    for (int64_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        memcpy(&word, text + at, size - at < 8 ? (size_t)(size - at) : 8);
        hash = (hash ^ hash >> 32 ^ word) * 0x9E3779B97F4A7C15u;
    }
    return hash;
}

/* The index of a text node among the texts, or -1. They form a tree that branches on the bits of their
 * hashes. */
static int64_t intern(reader *r, npar_value value) {
    if (r->text_of[value]) return r->text_of[value] - 1;
    npar_node node = node_of(r, value);
    const char *data = r->pickle->data, *own = data + node.first;
    int64_t at = 0, count = r->out->texts.count;
    for (uint64_t bits = hash_of(own, node.second), depth = 0; at < count; bits <<= 1, depth++) {
        npar_text *near = text_at(r, at);
        if (near->size == node.second && !memcmp(data + near->start, own, node.second)) break;
        if (depth > 64 && !spend(r, 1 + node.second)) return -1; /* texts made to collide */
        if (!near->below[bits >> 63]) near->below[bits >> 63] = (uint32_t)count;
        at = near->below[bits >> 63];
    }
    if (at == count) {
        npar_text *added = npar_pickle_extend(r->pickle, &r->out->texts, 1, sizeof *added);
        if (!added) return -1;
        *added = (npar_text){.start = node.first, .size = node.second};
    }
    r->text_of[value] = (uint32_t)at + 1;
    return at;
}

/* None if it is missing. */
static inline npar_value field(reader *r, npar_node dict, const char *name) {
    for (int64_t i = spend(r, dict.second / 8) ? dict.second : 0; i > 0; i -= 2)
        if (npar_is_text(r->pickle, item_of(r, dict, i - 2), name)) return item_of(r, dict, i - 1);
    return NPAR_THE_NONE;
}

static bool fields_of(reader *r, npar_value value, const char *what, npar_node *fields) {
    npar_node record = node_of(r, value);
    *fields = node_of(r, record.kind == NPAR_RECORD ? record.second : NPAR_THE_NONE);
    return fields->kind == NPAR_DICT || npar_pickle_refuse(r->pickle, "%s is not a record with fields", what);
}

/* ---- The three dicts ---- */

static npar_node type_in(reader *r, npar_node fields) {
    npar_node record = node_of(r, field(r, fields, "properties"));
    npar_node state = node_of(r, record.kind == NPAR_RECORD ? record.second : NPAR_THE_NONE);
    if (state.kind == NPAR_DICT) return node_of(r, field(r, state, "dtype")); /* before torch 2.3 */
    return node_of(r, state.kind == NPAR_TUPLE && state.second ? item_of(r, state, 0) : NPAR_THE_NONE);
}

static bool read_tensor(reader *r, int64_t key, npar_value record) {
    npar_node fields, box;
    if (!fields_of(r, record, "its entry", &fields)) return false;
    npar_node type = type_in(r, fields), chunks = node_of(r, field(r, fields, "chunks"));
    if (type.kind != NPAR_GLOBAL || chunks.kind != NPAR_LIST)
        return npar_pickle_refuse(r->pickle, "it has no dtype or no chunks");
    int64_t module = intern(r, type.first), name = module < 0 ? -1 : intern(r, type.second);
    npar_list *table = &text_at(r, key)->tensor;
    if (name < 0 || !write_row(r, table, (int64_t[]){module, name}, 2) ||
        !write_counts(r, table, field(r, fields, "size"), "shape"))
        return false;
    for (int64_t i = 0; i < chunks.second; i++)
        if (!fields_of(r, item_of(r, chunks, i), "a chunk", &box) ||
            !write_counts(r, table, field(r, box, "offsets"), "chunk offset") ||
            !write_counts(r, table, field(r, box, "sizes"), "chunk shape"))
            return false;
    text_at(r, key)->chunks = chunks.second;
    return true;
}

static bool is_object(const reader *r, npar_value value) {
    npar_node record = node_of(r, value);
    npar_node kind = node_of(r, record.kind == NPAR_RECORD ? record.first : NPAR_THE_NONE);
    return kind.kind == NPAR_GLOBAL && npar_is_text(r->pickle, kind.second, "BytesStorageMetadata");
}

static bool read_entries(reader *r, npar_node entries) {
    for (int64_t i = 0, chunks = 0; i < entries.second; i += 2) {
        npar_value name = item_of(r, entries, i), record = item_of(r, entries, i + 1);
        if (node_of(r, name).kind != NPAR_TEXT) return npar_pickle_refuse(r->pickle, "a key is not text");
        int64_t key = intern(r, name),
                *listed = key < 0 ? NULL : npar_pickle_extend(r->pickle, &r->out->keys, 1, sizeof key);
        if (!listed) return false;
        *listed = key;
        text_at(r, key)->tensor.count = text_at(r, key)->chunks = 0;
        if (!is_object(r, record) && !read_tensor(r, key, record)) {
            r->out->culprit = key;
            return false;
        }
        chunks += text_at(r, key)->chunks; /* tensors could share one long list */
        if (chunks > r->pickle->size)
            return npar_pickle_refuse(r->pickle, "it lists more chunks than it has bytes");
    }
    return true;
}

static bool is_true(npar_node node) {
    if (node.kind == NPAR_INTEGER) return npar_integer_of(node) != 0;
    return node.kind >= NPAR_GLOBAL || node.second;
}

static bool read_place(reader *r, npar_value index_record, npar_value place_record) {
    npar_node index, place;
    if (!fields_of(r, index_record, "an item's index", &index) ||
        !fields_of(r, place_record, "an item's place", &place))
        return false;
    npar_value name = field(r, index, "fqn"), offsets = field(r, index, "offset"),
               file = field(r, place, "relative_path");
    if (node_of(r, name).kind != NPAR_TEXT) return npar_pickle_refuse(r->pickle, "an item has no key");
    npar_node start = node_of(r, field(r, place, "offset")), size = node_of(r, field(r, place, "length"));
    int64_t length = node_of(r, file).kind != NPAR_TEXT                        ? 0
                     : start.kind != NPAR_INTEGER || size.kind != NPAR_INTEGER ? 1
                                                                               : 4;
    int64_t key = intern(r, name);
    if (length && !r->pickle->verdict) r->out->last_file = intern(r, file);
    int64_t row[] = {r->out->last_file, npar_integer_of(start), npar_integer_of(size),
                     is_true(node_of(r, field(r, place, "transform_descriptors")))};
    if (r->pickle->verdict) return false;
    npar_list *table = &text_at(r, key)->places;
    return (offsets == NPAR_THE_NONE ? write_row(r, table, &(int64_t){-1}, 1)
                                     : write_counts(r, table, offsets, "chunk offset")) &&
           write_row(r, table, row, length);
}

/* One that makes no sense is passed over. */
static void read_path(reader *r, npar_value name, npar_node path) {
    int64_t key = node_of(r, name).kind == NPAR_TEXT ? intern(r, name) : -1, row[NPAR_LONGEST_ROW];
    if (key < 0) return;
    text_at(r, key)->path.count = 0;
    if (path.kind != NPAR_TUPLE || path.second > NPAR_LONGEST_ROW) return;
    for (int64_t i = 0; i < path.second; i++) {
        npar_value step = item_of(r, path, i);
        row[i] = step & NPAR_SMALL                    ? 2 * (int64_t)(step ^ NPAR_SMALL) + 1
                 : node_of(r, step).kind == NPAR_TEXT ? 2 * intern(r, step)
                                                      : -1;
        if (row[i] < 0) return;
    }
    write_row(r, &text_at(r, key)->path, row, path.second);
}

static void read_root(reader *r) {
    npar_node root;
    if (!fields_of(r, r->pickle->root, "its top level", &root)) return;
    npar_node entries = node_of(r, field(r, root, "state_dict_metadata")),
              places = node_of(r, field(r, root, "storage_data"));
    npar_node paths = node_of(r, field(r, root, "planner_data"));
    if (entries.kind != NPAR_DICT || places.kind != NPAR_DICT)
        npar_pickle_refuse(r->pickle, "it lacks state_dict_metadata or storage_data");
    if (r->pickle->verdict || !read_entries(r, entries)) return;
    for (int64_t i = 0; i < places.second; i += 2)
        if (!read_place(r, item_of(r, places, i), item_of(r, places, i + 1))) return;
    for (int64_t i = 0; paths.kind == NPAR_DICT && i < paths.second && !r->pickle->verdict; i += 2)
        read_path(r, item_of(r, paths, i), node_of(r, item_of(r, paths, i + 1)));
}

void npar_metadata_read(npar_metadata *metadata, npar_pickle *pickle) {
    *metadata = (npar_metadata){.last_file = -1, .culprit = -1};
    reader r = {metadata, pickle, npar_sys_zeroed(pickle->nodes.count, sizeof *r.text_of),
                CREDIT_PER_BYTE * pickle->size + FREE_CREDIT};
    if (r.text_of)
        read_root(&r);
    else
        pickle->verdict = NPAR_EXHAUSTED;
    free(r.text_of);
}

void npar_metadata_free(npar_metadata *metadata) {
    for (int64_t i = 0; i < metadata->texts.count; i++) {
        npar_text *text = (npar_text *)metadata->texts.items + i;
        free(text->tensor.items);
        free(text->places.items);
        free(text->path.items);
    }
    free(metadata->texts.items);
    free(metadata->keys.items);
}
