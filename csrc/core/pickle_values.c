/* What opcodes make, and what they are refused. */
#include "core/pickle_machine.h"

enum { INTEGER_BYTES = 1024, NAME_BYTES = 1024 };

/* A global's note: the plain value that calling it makes. */
typedef enum { MAKES_RECORD, MAKES_DICT, MAKES_TUPLE, MAKES_BYTES, MAKES_SET, MAKES_FROZENSET } makes;
enum { GROWN = 1 }; /* a container's note: it has cells up to the next power of two */

static const struct {
    const char *module, *name;
    makes makes;
} plain[] = {
    {"collections", "OrderedDict", MAKES_DICT},
    {"torch", "Size", MAKES_TUPLE},
    {"_codecs", "encode", MAKES_BYTES},
    {"builtins", "bytes", MAKES_BYTES},
    {"__builtin__", "bytes", MAKES_BYTES},
    {"builtins", "set", MAKES_SET},
    {"__builtin__", "set", MAKES_SET},
    {"builtins", "frozenset", MAKES_FROZENSET},
    {"__builtin__", "frozenset", MAKES_FROZENSET},
};

static const char *const type_names[] = {
    [NPAR_NONE] = "NoneType", [NPAR_BOOL] = "bool",
    [NPAR_INTEGER] = "int",   [NPAR_LONG] = "int",
    [NPAR_FLOAT] = "float",   [NPAR_TEXT] = "str",
    [NPAR_BYTES] = "bytes",   [NPAR_LATIN1] = "bytes",
    [NPAR_TUPLE] = "tuple",   [NPAR_FROZENSET] = "frozenset",
    [NPAR_SET] = "set",       [NPAR_LIST] = "list",
    [NPAR_DICT] = "dict",     [NPAR_GLOBAL] = "Global",
    [NPAR_RECORD] = "Record", [NPAR_OPAQUE] = "tensor",
};

static npar_node node_of(const npar_machine *m, npar_value value) { return npar_node_of(m->pickle, value); }
static npar_node *node_at(const npar_machine *m, npar_value value) {
    return (npar_node *)m->pickle->nodes.items + value;
}
static const uint8_t *bytes_at(const npar_machine *m, int64_t start) {
    return (const uint8_t *)m->pickle->data + start;
}
static bool is_heard(const npar_machine *m) { return m->observer && !m->pickle->verdict; }

static void heed(const npar_machine *m, bool goes_on) {
    if (!goes_on && !m->pickle->verdict) m->pickle->verdict = NPAR_ABANDONED;
}

static npar_value refuse(const npar_machine *m, const char *problem) {
    npar_pickle_refuse(m->pickle, "%s", problem);
    return NPAR_THE_NONE;
}

static bool spend(npar_machine *m, int64_t count) {
    m->credit -= count;
    if (m->credit < 0) refuse(m, "it repeats its parts too often");
    return !m->pickle->verdict;
}

/* ---- Values with no parts ---- */

npar_value npar_make(npar_machine *m, npar_kind kind, int64_t first, int64_t second) {
    npar_pickle *pickle = m->pickle;
    npar_node *node = pickle->verdict ? NULL : npar_pickle_extend(pickle, &pickle->nodes, 1, sizeof *node);
    if (!node) return NPAR_THE_NONE;
    *node = (npar_node){(uint32_t)first, (uint32_t)second, (uint16_t)kind, 0};
    npar_value value = (npar_value)(pickle->nodes.count - 1);
    if (m->observer && kind != NPAR_RECORD) heed(m, m->observer->made(m->observer->context, value));
    return value;
}

npar_value npar_make_integer(npar_machine *m, int64_t number) {
    if (number >= 0 && number <= INT32_MAX) return NPAR_SMALL | (npar_value)number;
    return npar_make(m, NPAR_INTEGER, number, (int64_t)((uint64_t)number >> 32));
}

npar_value npar_make_long(npar_machine *m, int64_t start, int64_t count) {
    if (count > INTEGER_BYTES)
        npar_pickle_refuse(m->pickle, "an integer has %lld bytes, and the limit is %d", (long long)count,
                           INTEGER_BYTES);
    const uint8_t *bytes = bytes_at(m, start);
    while (count > 8 && bytes[count - 1] == (bytes[count - 2] & 0x80 ? 0xFF : 0)) count--;
    if (count > 8) return npar_make(m, NPAR_LONG, start, count);
    int64_t number = count && bytes[count - 1] & 0x80 ? -1 : 0;
    memcpy(&number, bytes, (size_t)count);
    return npar_make_integer(m, number);
}

/* The length of the character at `text`, or 0 if it is not one. */
static int character_bytes(const uint8_t *text, int64_t left) {
    int length = text[0] < 0x80   ? 1
                 : text[0] < 0xC2 ? 0
                 : text[0] < 0xE0 ? 2
                 : text[0] < 0xF0 ? 3
                 : text[0] < 0xF5 ? 4
                                  : 0;
    if (length > left) return 0;
    for (int i = 1; i < length; i++)
        if ((text[i] & 0xC0) != 0x80) return 0;
    bool too_long = (text[0] == 0xE0 && text[1] < 0xA0) || (text[0] == 0xF0 && text[1] < 0x90);
    return too_long || (text[0] == 0xF4 && text[1] > 0x8F) ? 0 : length;
}

static uint8_t greatest_byte(const uint8_t *bytes, int64_t count) {
    uint8_t greatest = 0;
    for (int64_t i = 0; i < count; i++) greatest = bytes[i] > greatest ? bytes[i] : greatest;
    return greatest;
}

npar_value npar_make_text(npar_machine *m, int64_t start, int64_t count) {
    const uint8_t *text = bytes_at(m, start);
    int64_t at = greatest_byte(text, count) < 0x80 ? count : 0;
    for (int length; at < count && (length = character_bytes(text + at, count - at));) at += length;
    if (at < count) npar_pickle_damaged(m->pickle);
    return npar_make(m, NPAR_TEXT, start, count);
}

npar_value npar_make_global(npar_machine *m, npar_value module, npar_value name) {
    npar_node first = node_of(m, module), second = node_of(m, name);
    if (first.kind != NPAR_TEXT || second.kind != NPAR_TEXT || first.second + second.second > NAME_BYTES)
        return refuse(m, "it names a class by something other than a short text");
    npar_value global = npar_make(m, NPAR_GLOBAL, module, name);
    for (size_t i = 0; i < sizeof plain / sizeof *plain && !m->pickle->verdict; i++)
        if (npar_is_text(m->pickle, name, plain[i].name) && npar_is_text(m->pickle, module, plain[i].module))
            node_at(m, global)->note = (uint16_t)plain[i].makes;
    return global;
}

/* ---- Keys. Python hashes a tuple by recursion with no guard, and huge integers can be made to collide ----
 */

typedef struct {
    int64_t weight, count;
    bool unhashable;
} weighing;

static bool exceeds_64_bits(const npar_machine *m, npar_node node) {
    const uint8_t *bytes = bytes_at(m, node.first);
    return node.second > 9 || !(bytes[8] == 0 || (bytes[8] == 0xFF && greatest_byte(bytes, 8)));
}

static bool weigh(npar_machine *m, weighing *sum, npar_value value, int depth) {
    npar_node node = node_of(m, value);
    bool nests = node.kind == NPAR_TUPLE || node.kind == NPAR_FROZENSET;
    sum->count++;
    sum->unhashable |= node.kind == NPAR_LIST || node.kind == NPAR_DICT || node.kind == NPAR_SET;
    if (nests || node.kind == NPAR_TEXT || node.kind == NPAR_BYTES || node.kind == NPAR_LATIN1)
        sum->weight += node.second;
    if (sum->weight > NPAR_KEY_WEIGHT || (node.kind == NPAR_LONG && exceeds_64_bits(m, node)))
        return npar_pickle_refuse(m->pickle, "a key of a dict or set is too large");
    if (nests && depth == NPAR_NESTING) return npar_pickle_refuse(m->pickle, NPAR_TOO_DEEP, NPAR_NESTING);
    for (int64_t i = nests ? node.second : 0; i-- > 0;)
        if (!weigh(m, sum, npar_item_of(m->pickle, node, i), depth + 1)) return false;
    return true;
}

/* Checks the members of a set or the keys of a dict, which are on the stack. */
static void check_keys(npar_machine *m, int64_t from, bool pairs) {
    bool unhashable = false;
    if (!pairs) spend(m, m->stack.count - from);
    for (int64_t i = from; i < m->stack.count && !m->pickle->verdict && !(pairs && unhashable);
         i += 1 + pairs) {
        npar_node key = node_of(m, npar_stack(m)[i]);
        if (pairs && (key.kind == NPAR_RECORD || (key.kind == NPAR_TEXT && key.second < NPAR_KEY_WEIGHT)))
            continue;
        weighing sum = {0};
        if (weigh(m, &sum, npar_stack(m)[i], 0)) spend(m, sum.count);
        unhashable |= sum.unhashable;
    }
    if (unhashable) npar_pickle_damaged(m->pickle);
}

/* ---- Containers ---- */

static npar_value make_fixed(npar_machine *m, npar_kind kind, int64_t from) {
    npar_pickle *pickle = m->pickle;
    int64_t first = pickle->cells.count, count = m->stack.count - from;
    npar_value *cells = npar_pickle_extend(pickle, &pickle->cells, count, sizeof *cells);
    if (cells) memcpy(cells, npar_stack(m) + from, (size_t)count * sizeof *cells);
    m->stack.count = from;
    return npar_make(m, kind, first, count);
}

npar_value npar_make_tuple(npar_machine *m, int64_t from) { return make_fixed(m, NPAR_TUPLE, from); }

npar_value npar_make_frozenset(npar_machine *m, int64_t from) {
    check_keys(m, from, false);
    return make_fixed(m, NPAR_FROZENSET, from);
}

static int64_t power_of_two(int64_t least) {
    return least <= 1 ? 1 : (int64_t)1 << (64 - __builtin_clzll((uint64_t)least - 1));
}

/* Most containers are filled at once, and get no spare cells. */
static void append(npar_pickle *pickle, npar_node *node, const npar_value *items, int64_t count) {
    int64_t total = node->second + count;
    if (total > (node->note == GROWN ? power_of_two(node->second) : node->second)) {
        int64_t first = pickle->cells.count, room = node->second ? power_of_two(total) : total;
        npar_value *cells = npar_pickle_extend(pickle, &pickle->cells, room, sizeof *cells);
        if (!cells) return;
        memcpy(cells, (npar_value *)pickle->cells.items + node->first, node->second * sizeof *cells);
        node->first = (uint32_t)first;
        node->note = node->second ? GROWN : 0;
    }
    memcpy((npar_value *)pickle->cells.items + node->first + node->second, items,
           (size_t)count * sizeof *items);
    node->second = (uint32_t)total;
}

void npar_add_items(npar_machine *m, npar_value target, int64_t from, bool pairs) {
    npar_kind kind = node_of(m, target).kind;
    int64_t count = m->stack.count - from;
    if (pairs && count % 2 && kind == NPAR_DICT)
        refuse(m, "a key of a dict has no value");
    else if (pairs && count % 2)
        npar_pickle_damaged(m->pickle);
    else if (kind == (pairs ? NPAR_DICT : NPAR_SET))
        check_keys(m, from, pairs);
    else if (kind != NPAR_RECORD && (pairs || kind != NPAR_LIST))
        npar_pickle_refuse(m->pickle, "it adds items to a %s", type_names[kind]);
    const npar_value *items = npar_stack(m) + from;
    if (kind != NPAR_RECORD && !m->pickle->verdict) append(m->pickle, node_at(m, target), items, count);
    if (is_heard(m)) heed(m, m->observer->added(m->observer->context, target, items, count, pairs));
    m->stack.count = from;
}

/* ---- Calls ---- */

npar_value npar_make_record(npar_machine *m, npar_value kind, npar_value arguments) {
    npar_value record = npar_make(m, NPAR_RECORD, kind, NPAR_THE_NONE);
    if (is_heard(m)) heed(m, m->observer->called(m->observer->context, &record, arguments));
    return record;
}

void npar_set_state(npar_machine *m, npar_value target, npar_value state) {
    npar_kind kind = node_of(m, target).kind;
    if (kind == NPAR_RECORD) {
        node_at(m, target)->second = state;
        if (is_heard(m)) heed(m, m->observer->stated(m->observer->context, target, state));
    } else if (kind != NPAR_DICT) { /* a state dict's `_metadata` attribute is dropped */
        npar_pickle_refuse(m->pickle, "it sets the state of a %s", type_names[kind]);
    }
}

static npar_value make_bytes(npar_machine *m, npar_node arguments) {
    if (!arguments.second) return npar_make(m, NPAR_BYTES, 0, 0);
    npar_node text = node_of(m, npar_item_of(m->pickle, arguments, 0));
    if (text.kind != NPAR_TEXT || arguments.second != 2 ||
        !npar_is_text(m->pickle, npar_item_of(m->pickle, arguments, 1), "latin1"))
        return refuse(m, "it builds bytes from something other than Latin-1 text");
    if (spend(m, text.second) && greatest_byte(bytes_at(m, text.first), text.second) > 0xC3)
        npar_pickle_damaged(m->pickle);
    return npar_make(m, NPAR_LATIN1, text.first, text.second);
}

static void push_items(npar_machine *m, npar_node node) {
    for (int64_t i = 0; i < node.second && !m->pickle->verdict; i++)
        npar_push(m, npar_item_of(m->pickle, node, i));
}

static npar_value make_dict(npar_machine *m, npar_node pairs) {
    npar_value dict = npar_make(m, NPAR_DICT, 0, 0);
    for (int64_t i = 0, from = m->stack.count; i < pairs.second && !m->pickle->verdict; i++) {
        npar_node pair = node_of(m, npar_item_of(m->pickle, pairs, i));
        if (!npar_is_sequence(pair) || pair.second != 2) npar_pickle_damaged(m->pickle);
        push_items(m, pair);
        npar_add_items(m, dict, from, true);
    }
    return dict;
}

static npar_value make_container(npar_machine *m, makes what, npar_node arguments) {
    npar_value only = arguments.second ? npar_item_of(m->pickle, arguments, 0) : NPAR_THE_EMPTY_TUPLE;
    npar_node items = node_of(m, only);
    if (arguments.second > 1 || !npar_is_sequence(items))
        return refuse(m, "it builds a container from something other than a list");
    /* A set's members are paid for when they are checked. */
    if ((what == MAKES_DICT || what == MAKES_TUPLE) && !spend(m, items.second)) return NPAR_THE_NONE;
    if (what == MAKES_DICT) return make_dict(m, items);
    if (what == MAKES_TUPLE && items.kind == NPAR_TUPLE) return only;
    int64_t from = m->stack.count;
    push_items(m, items);
    if (what != MAKES_SET)
        return what == MAKES_TUPLE ? npar_make_tuple(m, from) : npar_make_frozenset(m, from);
    npar_value set = npar_make(m, NPAR_SET, 0, 0);
    npar_add_items(m, set, from, false);
    return set;
}

npar_value npar_make_call(npar_machine *m, npar_value kind, npar_value arguments) {
    npar_node called = node_of(m, kind), given = node_of(m, arguments);
    if (given.kind != NPAR_TUPLE)
        npar_pickle_refuse(m->pickle, "it passes a %s as the arguments of a call", type_names[given.kind]);
    /* A record can be a method or a nested class, fetched by getattr. */
    if (called.kind != NPAR_GLOBAL && called.kind != NPAR_RECORD)
        npar_pickle_refuse(m->pickle, "it calls a %s", type_names[called.kind]);
    if (m->pickle->verdict) return NPAR_THE_NONE;
    if (called.note == MAKES_RECORD) return npar_make_record(m, kind, arguments);
    return called.note == MAKES_BYTES ? make_bytes(m, given) : make_container(m, called.note, given);
}
