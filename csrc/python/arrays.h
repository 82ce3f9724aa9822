/* What the files that bind the array kernels share. Functions that return int give 0, or -1 with an
 * exception set. */
#ifndef NPAR_ARRAYS_H
#define NPAR_ARRAYS_H

#include "python/module.h"

#include "core/matrix.h"
#include "core/walk.h"

/* A NumPy array or CPU torch tensor. The caller keeps `object` alive for as long as it uses the view. */
typedef struct {
    PyObject *object; /* borrowed */
    PyObject *dtype;  /* borrowed: its neuronpar.dtypes.DType, of which there is one per type */
    bool writable, is_torch;
    npar_view view;
} npar_tensor;

int npar_read_tensor(npar_tensor *tensor, PyObject *object);

/* A new reference to an uninitialized, contiguous tensor of the kind, type and rank of `model`. */
PyObject *npar_new_tensor(npar_tensor *tensor, const npar_tensor *model, const int64_t *shape);

/* Tells autograd that a torch tensor changes in place. */
int npar_mark_written(const npar_tensor *tensor);

PyObject *npar_tuple_of(const int64_t *values, int count);

/* Reads exactly `count` integers. `name` is for the message. */
int npar_read_integers(int64_t *values, Py_ssize_t count, PyObject *sequence, const char *name);

/* Refuses a destination that is read-only, overlaps itself, or is not of `shape`. */
int npar_check_destination(const npar_tensor *dst, const int64_t *shape, int rank);

/* Refuses types that do not convert, and tensors that share memory. */
int npar_check_transfer(const npar_tensor *dst, const npar_tensor *src);

/* Runs checked copies, without the GIL unless they are tiny. Fails only if a signal handler raises. */
int npar_run_copies(npar_pair *pairs, Py_ssize_t count);

/* Of a view with two axes. */
static inline npar_matrix npar_matrix_of(const npar_view *view) {
    return (npar_matrix){view->data, view->strides[0], view->strides[1], view->dtype};
}

int npar_add_deltas(PyObject *module);
int npar_add_settings(PyObject *module);
int npar_add_tensors(PyObject *module);
int npar_add_shards(PyObject *module);
int npar_add_lowrank(PyObject *module);

#endif
