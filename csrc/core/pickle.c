/* The opcodes, the marks and the memo. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/pickle_machine.h"

enum { NEWEST_PROTOCOL = 5, FREE_CREDIT = 1 << 20 };

bool npar_pickle_refuse(npar_pickle *pickle, const char *format, ...) {
    if (pickle->verdict) return false;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(pickle->problem, sizeof pickle->problem, format, arguments);
    va_end(arguments);
    pickle->verdict = NPAR_MALFORMED;
    return false;
}

/* Too few bytes or operands, an unset memo, an unhashable key, bad UTF-8. */
bool npar_pickle_damaged(npar_pickle *pickle) {
    return npar_pickle_refuse(pickle, "it is damaged or cut short near byte %lld", (long long)pickle->at);
}

/* ---- The memo: an array while indices come in order, and then a tree that branches on their bits ---- */

typedef struct {
    uint32_t index, below[2];
    npar_value value;
} branch;

typedef struct {
    npar_list ordered, tree;
} memo;

/* The branch that has `index`, or else the one under which it belongs, on the side `*side`. */
static branch *descend(const memo *self, uint32_t index, int *side) {
    branch *all = self->tree.items, *at = all;
    for (uint32_t bits = index; at->index != index; bits >>= 1) {
        *side = (int)(bits & 1);
        if (!at->below[*side]) break;
        at = all + at->below[*side];
    }
    return at;
}

static inline void remember(npar_pickle *pickle, memo *self, uint32_t index, npar_value value) {
    if (index == self->ordered.count && !self->tree.count)
        npar_pickle_extend(pickle, &self->ordered, 1, sizeof value);
    if (index < self->ordered.count) {
        ((npar_value *)self->ordered.items)[index] = value;
        return;
    }
    if (self->tree.count) {
        int side = 0;
        branch *near = descend(self, index, &side);
        if (near->index == index) {
            near->value = value;
            return;
        }
        near->below[side] = (uint32_t)self->tree.count;
    }
    branch *added = npar_pickle_extend(pickle, &self->tree, 1, sizeof *added);
    if (added) *added = (branch){.index = index, .value = value};
}

static inline npar_value recall(npar_pickle *pickle, const memo *self, uint32_t index) {
    if (index < self->ordered.count) return ((npar_value *)self->ordered.items)[index];
    int side = 0;
    const branch *near = self->tree.count ? descend(self, index, &side) : NULL;
    if (near && near->index == index) return near->value;
    npar_pickle_damaged(pickle);
    return NPAR_THE_NONE;
}

/* ---- Operands ---- */

typedef struct {
    npar_machine machine;
    memo memo;
    int64_t marks[NPAR_NESTING], mark_count;
} run;

/* Passes over `count` bytes, and returns where they start. */
static inline int64_t skip(npar_pickle *pickle, uint64_t count) {
    int64_t start = pickle->at;
    if (count <= (uint64_t)(pickle->size - start))
        pickle->at += (int64_t)count;
    else
        npar_pickle_damaged(pickle);
    return start;
}

static inline uint64_t number(npar_pickle *pickle, size_t width) {
    uint64_t value = 0;
    int64_t start = skip(pickle, width);
    if (pickle->at > start) memcpy(&value, pickle->data + start, width);
    return value;
}

/* A length of `width` bytes, and then that many. */
static npar_value counted(npar_machine *m, size_t width, npar_kind kind) {
    int64_t start = skip(m->pickle, number(m->pickle, width)), count = m->pickle->at - start;
    if (kind == NPAR_TEXT) return npar_make_text(m, start, count);
    return kind == NPAR_LONG ? npar_make_long(m, start, count) : npar_make(m, kind, start, count);
}

static npar_value line(npar_machine *m) {
    npar_pickle *pickle = m->pickle;
    const char *rest = pickle->data + pickle->at,
               *end = memchr(rest, '\n', (size_t)(pickle->size - pickle->at));
    if (end) return npar_make_text(m, skip(pickle, (uint64_t)(end - rest + 1)), end - rest);
    npar_pickle_damaged(pickle);
    return NPAR_THE_NONE;
}

/* The height of the stack without its top `count` values. */
static inline int64_t under(npar_machine *m, int64_t count) {
    if (m->stack.count >= count) return m->stack.count - count;
    npar_pickle_damaged(m->pickle);
    return m->stack.count;
}

/* The value just below a height. */
static inline npar_value below(npar_machine *m, int64_t height) {
    if (height > 0 && height <= m->stack.count) return npar_stack(m)[height - 1];
    npar_pickle_damaged(m->pickle);
    return NPAR_THE_NONE;
}

static inline npar_value top(npar_machine *m) { return below(m, m->stack.count); }

static inline npar_value pop(npar_machine *m) {
    npar_value value = top(m);
    m->stack.count = under(m, 1);
    return value;
}

/* It may be above the top of the stack. */
static int64_t pop_mark(run *r) {
    if (r->mark_count) return r->marks[--r->mark_count];
    npar_pickle_damaged(r->machine.pickle);
    return 0;
}

static int64_t marked(run *r) {
    int64_t mark = pop_mark(r);
    return mark < r->machine.stack.count ? mark : r->machine.stack.count;
}

static void add(npar_machine *m, int64_t from, bool pairs) {
    npar_value target = below(m, from);
    if (!m->pickle->verdict) npar_add_items(m, target, from, pairs);
}

/* ---- Opcodes ---- */

/* Runs an opcode that leaves a new value on the stack, and returns that. */
static inline npar_value produce(run *r, int opcode) {
    npar_machine *m = &r->machine;
    npar_pickle *pickle = m->pickle;
    npar_value last = NPAR_THE_NONE;
    switch (opcode) {
    case 'h': /* BINGET */
        return recall(pickle, &r->memo, (uint32_t)number(pickle, 1));
    case 'j': /* LONG_BINGET */
        return recall(pickle, &r->memo, (uint32_t)number(pickle, 4));
    case 'N': /* NONE */
        return NPAR_THE_NONE;
    case 0x88: /* NEWTRUE */
        return NPAR_THE_TRUE;
    case 0x89: /* NEWFALSE */
        return NPAR_THE_FALSE;
    case 'K': /* BININT1 */
        return NPAR_SMALL | (npar_value)number(pickle, 1);
    case 'M': /* BININT2 */
        return NPAR_SMALL | (npar_value)number(pickle, 2);
    case 'J': /* BININT */
        return npar_make_integer(m, (int32_t)number(pickle, 4));
    case 0x8A: /* LONG1 */
        return counted(m, 1, NPAR_LONG);
    case 0x8B: /* LONG4 */
        return counted(m, 4, NPAR_LONG);
    case 'G': /* BINFLOAT */
        return npar_make(m, NPAR_FLOAT, skip(pickle, 8), 8);
    case 0x8C: /* SHORT_BINUNICODE */
    case 'U':  /* SHORT_BINSTRING */
        return counted(m, 1, NPAR_TEXT);
    case 'X': /* BINUNICODE */
    case 'T': /* BINSTRING */
        return counted(m, 4, NPAR_TEXT);
    case 0x8D: /* BINUNICODE8 */
        return counted(m, 8, NPAR_TEXT);
    case 'C': /* SHORT_BINBYTES */
        return counted(m, 1, NPAR_BYTES);
    case 'B': /* BINBYTES */
        return counted(m, 4, NPAR_BYTES);
    case 0x8E: /* BINBYTES8 */
    case 0x96: /* BYTEARRAY8 */
        return counted(m, 8, NPAR_BYTES);
    case ')': /* EMPTY_TUPLE */
        return NPAR_THE_EMPTY_TUPLE;
    case 0x85: /* TUPLE1 */
    case 0x86: /* TUPLE2 */
    case 0x87: /* TUPLE3 */
        return npar_make_tuple(m, under(m, opcode - 0x84));
    case 't': /* TUPLE */
        return npar_make_tuple(m, marked(r));
    case 0x91: /* FROZENSET */
        return npar_make_frozenset(m, marked(r));
    case ']': /* EMPTY_LIST */
        return npar_make(m, NPAR_LIST, 0, 0);
    case '}': /* EMPTY_DICT */
        return npar_make(m, NPAR_DICT, 0, 0);
    case 0x8F: /* EMPTY_SET */
        return npar_make(m, NPAR_SET, 0, 0);
    case 'c': /* GLOBAL */
        last = line(m);
        return npar_make_global(m, last, line(m));
    case 0x93: /* STACK_GLOBAL */
        last = pop(m);
        return npar_make_global(m, pop(m), last);
    case 'R':  /* REDUCE */
    case 0x81: /* NEWOBJ */
        last = pop(m);
        return npar_make_call(m, pop(m), last);
    case 0x92: /* NEWOBJ_EX */
        last = npar_make_tuple(m, under(m, 2));
        return npar_make_call(m, pop(m), last);
    case 'Q': /* BINPERSID */
        return npar_make_record(m, NPAR_THE_NONE, npar_make_tuple(m, under(m, 1)));
    default:
        npar_pickle_refuse(pickle, "byte %lld is 0x%02x, not a supported opcode of protocols 2 to 5",
                           (long long)pickle->at - 1, opcode);
        return NPAR_THE_NONE;
    }
}

/* False at the end of the pickle. */
static inline bool step(run *r) {
    npar_machine *m = &r->machine;
    npar_pickle *pickle = m->pickle;
    int opcode = (int)number(pickle, 1);
    switch (opcode) {
    case 0x94: /* MEMOIZE */
        remember(pickle, &r->memo, (uint32_t)(r->memo.ordered.count + r->memo.tree.count), top(m));
        break;
    case 'q':   /* BINPUT */
    case 'r': { /* LONG_BINPUT */
        uint32_t index = (uint32_t)(opcode == 'q' ? number(pickle, 1) : number(pickle, 4));
        remember(pickle, &r->memo, index, top(m));
        break;
    }
    case '(': /* MARK */
        if (r->mark_count == NPAR_NESTING) return npar_pickle_refuse(pickle, NPAR_TOO_DEEP, NPAR_NESTING);
        r->marks[r->mark_count++] = m->stack.count;
        break;
    case 'a': /* APPEND */
        add(m, under(m, 1), false);
        break;
    case 'e':  /* APPENDS */
    case 0x90: /* ADDITEMS */
        add(m, marked(r), false);
        break;
    case 's': /* SETITEM */
        add(m, under(m, 2), true);
        break;
    case 'u': /* SETITEMS */
        add(m, pop_mark(r), true);
        break;
    case 'b': { /* BUILD */
        npar_value state = pop(m);
        npar_set_state(m, top(m), state);
        break;
    }
    case '0': /* POP */
        pop(m);
        break;
    case '1': /* POP_MARK */
        m->stack.count = marked(r);
        break;
    case 0x80: { /* PROTO */
        int protocol = (int)number(pickle, 1);
        if (protocol > NEWEST_PROTOCOL)
            npar_pickle_refuse(pickle, "its protocol is %d, and the newest known is %d", protocol,
                               NEWEST_PROTOCOL);
        break;
    }
    case 0x95: /* FRAME */
        skip(pickle, 8);
        break;
    case '.': /* STOP */
        pickle->root = pop(m);
        return false;
    default:
        npar_push(m, produce(r, opcode));
        break;
    }
    return true;
}

void npar_pickle_run(npar_pickle *pickle, const char *data, int64_t size, const npar_observer *observer) {
    *pickle = (npar_pickle){.data = data, .size = size};
    if (size > NPAR_PICKLE_BYTES) npar_pickle_refuse(pickle, "it has more than %d bytes", NPAR_PICKLE_BYTES);
    /* Each element that is copied or hashed is in the pickle, and is used once. */
    run r = {.machine = {.pickle = pickle, .observer = observer, .credit = 2 * size + FREE_CREDIT}};
    npar_pickle_extend(pickle, &pickle->cells, 0, sizeof(npar_value)); /* so that neither is ever NULL */
    npar_pickle_extend(pickle, &r.machine.stack, 0, sizeof(npar_value));
    npar_make(&r.machine, NPAR_NONE, 0, 0);
    npar_make(&r.machine, NPAR_BOOL, 0, 0);
    npar_make(&r.machine, NPAR_BOOL, 0, 1);
    npar_make(&r.machine, NPAR_TUPLE, 0, 0);
    while (!pickle->verdict && step(&r)) continue;
    free(r.machine.stack.items);
    free(r.memo.ordered.items);
    free(r.memo.tree.items);
}

void npar_pickle_free(npar_pickle *pickle) {
    free(pickle->nodes.items);
    free(pickle->cells.items);
    pickle->nodes = pickle->cells = (npar_list){0};
}
