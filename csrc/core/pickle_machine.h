/* The state of a run, shared by pickle.c, which reads opcodes, and pickle_values.c, which makes and checks
 * values. A step that fails gives its verdict and goes on with none for a value; the opcode is then the last.
 */
#ifndef NPAR_PICKLE_MACHINE_H
#define NPAR_PICKLE_MACHINE_H

#include "core/pickle.h"

#define NPAR_TOO_DEEP "it nests deeper than the limit of %d levels, or contains itself"

typedef struct {
    npar_pickle *pickle;
    const npar_observer *observer;
    npar_list stack;
    int64_t credit; /* elements that may yet be copied or hashed */
} npar_machine;

static inline npar_value *npar_stack(const npar_machine *m) { return m->stack.items; }

static inline void npar_push(npar_machine *m, npar_value value) {
    npar_value *top = npar_pickle_extend(m->pickle, &m->stack, 1, sizeof *top);
    if (top) *top = value;
}

npar_value npar_make(npar_machine *m, npar_kind kind, int64_t first, int64_t second);
npar_value npar_make_integer(npar_machine *m, int64_t number);
/* Of `count` bytes at `start` in the pickle. */
npar_value npar_make_long(npar_machine *m, int64_t start, int64_t count);
npar_value npar_make_text(npar_machine *m, int64_t start, int64_t count);
npar_value npar_make_global(npar_machine *m, npar_value module, npar_value name);
npar_value npar_make_record(npar_machine *m, npar_value kind, npar_value arguments);
npar_value npar_make_call(npar_machine *m, npar_value kind, npar_value arguments);
void npar_set_state(npar_machine *m, npar_value target, npar_value state);

/* These take their items off the stack, from the height `from` up. */
npar_value npar_make_tuple(npar_machine *m, int64_t from);
npar_value npar_make_frozenset(npar_machine *m, int64_t from);
void npar_add_items(npar_machine *m, npar_value target, int64_t from, bool pairs);

#endif
