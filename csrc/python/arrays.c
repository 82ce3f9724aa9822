/* copy, fingerprint, same_bytes and dequantizing, and the checks that precede every write. */
#include "python/arrays.h"

#include <string.h>

#include "core/matrix.h"

/* Fewer elements than this take less time than handing the GIL over. */
enum { GIL_ELEMENTS = 1 << 15 };

typedef struct {
    PyThreadState *saved; /* NULL while the GIL is held */
    bool interrupted;
} unlocked;

static bool no_signal_raised(void *arg) {
    unlocked *state = arg;
    if (!state->saved) return true;
    PyEval_RestoreThread(state->saved);
    state->interrupted = PyErr_CheckSignals() < 0;
    state->saved = PyEval_SaveThread();
    return !state->interrupted;
}

static npar_poll unlock(unlocked *state, int64_t elements) {
    *state = (unlocked){elements < GIL_ELEMENTS ? NULL : PyEval_SaveThread(), false};
    return (npar_poll){no_signal_raised, state};
}

static int relock(const unlocked *state) {
    if (state->saved) PyEval_RestoreThread(state->saved);
    return state->interrupted ? -1 : 0;
}

static bool has_shape(const npar_view *view, const int64_t *shape, int rank) {
    return view->rank == rank && memcmp(view->shape, shape, (size_t)rank * sizeof *shape) == 0;
}

/* Raises ValueError with two lists of integers in the places of `format`'s two %R. */
static int refuse(const char *format, const int64_t *a, int a_count, const int64_t *b, int b_count) {
    PyObject *first = npar_tuple_of(a, a_count), *second = first ? npar_tuple_of(b, b_count) : NULL;
    if (second) PyErr_Format(PyExc_ValueError, format, first, second);
    Py_XDECREF(first);
    Py_XDECREF(second);
    return -1;
}

int npar_check_destination(const npar_tensor *dst, const int64_t *shape, int rank) {
    const npar_view *view = &dst->view;
    if (!has_shape(view, shape, rank))
        return refuse("the destination has shape %R, but must have shape %R", view->shape, view->rank, shape,
                      rank);
    if (!dst->writable)
        return refuse("the destination, of shape %R and byte strides %R, is read-only", shape, rank,
                      view->strides, rank);
    if (npar_view_overlaps_itself(view))
        return refuse("the destination, of shape %R and byte strides %R, has elements that overlap in memory",
                      shape, rank, view->strides, rank);
    return 0;
}

int npar_check_transfer(const npar_tensor *dst, const npar_tensor *src) {
    if (dst->dtype != src->dtype && (dst->view.dtype < NPAR_F64 || src->view.dtype < NPAR_F64)) {
        PyErr_Format(
            PyExc_TypeError,
            "cannot copy %S to %S; the types must be equal, or both among float64, float32, bfloat16, "
            "float16, float8_e4m3fn and float8_e5m2",
            src->dtype, dst->dtype);
        return -1;
    }
    if (npar_views_overlap(&dst->view, &src->view))
        return refuse("the destination, of shape %R, overlaps the source, of shape %R, in memory; copy the "
                      "source first",
                      dst->view.shape, dst->view.rank, src->view.shape, src->view.rank);
    return 0;
}

int npar_run_copies(npar_pair *pairs, Py_ssize_t count) {
    int64_t elements = 0;
    for (Py_ssize_t i = 0; i < count; i++) elements += npar_view_count(&pairs[i].src);
    unlocked state;
    npar_walk_copy(pairs, count, unlock(&state, elements));
    return relock(&state);
}

/* Reads and checks both sides of a write, which must then go ahead. */
static int prepare_write(npar_tensor *dst, PyObject *dst_object, npar_tensor *src, PyObject *src_object) {
    if (npar_read_tensor(dst, dst_object) < 0 || npar_read_tensor(src, src_object) < 0 ||
        npar_check_destination(dst, src->view.shape, src->view.rank) < 0 || npar_check_transfer(dst, src) < 0)
        return -1;
    return npar_mark_written(dst);
}

static PyObject *copy(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *dst_object = NULL, *src_object = NULL;
    npar_tensor dst, src;
    if (!PyArg_UnpackTuple(args, "copy", 2, 2, &dst_object, &src_object) ||
        prepare_write(&dst, dst_object, &src, src_object) < 0)
        return NULL;
    npar_pair pair;
    npar_view_assign(&pair.dst, &dst.view);
    npar_view_assign(&pair.src, &src.view);
    npar_view_advise_huge_pages(&dst.view);
    return npar_run_copies(&pair, 1) < 0 ? NULL : Py_NewRef(dst_object);
}

static PyObject *same_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *a_object = NULL, *b_object = NULL;
    npar_tensor a, b;
    if (!PyArg_UnpackTuple(args, "same_bytes", 2, 2, &a_object, &b_object) ||
        npar_read_tensor(&a, a_object) < 0 || npar_read_tensor(&b, b_object) < 0)
        return NULL;
    if (a.dtype != b.dtype || !has_shape(&a.view, b.view.shape, b.view.rank)) Py_RETURN_FALSE;
    npar_pair pair = {a.view, b.view};
    unlocked state;
    bool equal = npar_walk_equal(&pair, unlock(&state, npar_view_count(&a.view)));
    return relock(&state) < 0 ? NULL : PyBool_FromLong(equal);
}

static int check_box(const npar_view *box, const int64_t *offset, const npar_view *full) {
    bool fits = npar_view_is_countable(full);
    for (int axis = 0; fits && axis < box->rank; axis++)
        fits = offset[axis] >= 0 && offset[axis] <= full->shape[axis] - box->shape[axis];
    if (fits) return 0;
    PyObject *extent = npar_tuple_of(box->shape, box->rank), *start = npar_tuple_of(offset, box->rank);
    PyObject *shape = npar_tuple_of(full->shape, box->rank);
    if (extent && start && shape)
        PyErr_Format(PyExc_ValueError,
                     "a box of shape %R at offset %R does not fit in a tensor of shape %R%s", extent, start,
                     shape, npar_view_is_countable(full) ? "" : ", which cannot exist");
    Py_XDECREF(extent);
    Py_XDECREF(start);
    Py_XDECREF(shape);
    return -1;
}

static PyObject *fingerprint(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *object = NULL, *offset_object = NULL, *shape_object = NULL;
    npar_tensor box;
    if (!PyArg_UnpackTuple(args, "fingerprint", 3, 3, &object, &offset_object, &shape_object) ||
        npar_read_tensor(&box, object) < 0)
        return NULL;
    int rank = box.view.rank;
    int64_t offset[NPAR_MAX_RANK];
    npar_view full;
    npar_view_assign(&full, &box.view);
    for (int axis = 0; axis < rank; axis++) offset[axis] = full.strides[axis] = 0;
    if ((offset_object != Py_None && npar_read_integers(offset, rank, offset_object, "offset") < 0) ||
        (shape_object != Py_None && npar_read_integers(full.shape, rank, shape_object, "shape") < 0) ||
        check_box(&box.view, offset, &full) < 0)
        return NULL;
    unlocked state;
    uint64_t sum =
        npar_walk_fingerprint(&box.view, offset, full.shape, unlock(&state, npar_view_count(&box.view)));
    return relock(&state) < 0 ? NULL : PyLong_FromUnsignedLongLong(sum);
}

static int check_scales(const npar_tensor *dst, const npar_tensor *src, const npar_tensor *scales,
                        const int64_t *block) {
    if (src->view.dtype < NPAR_F64 || scales->view.dtype < NPAR_F64) {
        PyErr_Format(PyExc_TypeError, "weights and scales must be floating point, not %S and %S", src->dtype,
                     scales->dtype);
        return -1;
    }
    if (src->view.rank != 2 || block[0] < 1 || block[1] < 1)
        return refuse("cannot cut a tensor of shape %R into blocks of %R", src->view.shape, src->view.rank,
                      block, 2);
    int64_t blocks[2];
    for (int axis = 0; axis < 2; axis++)
        blocks[axis] = src->view.shape[axis] / block[axis] + (src->view.shape[axis] % block[axis] != 0);
    if (!has_shape(&scales->view, blocks, 2))
        return refuse("the scales have shape %R, but must have shape %R", scales->view.shape,
                      scales->view.rank, blocks, 2);
    return npar_check_transfer(dst, scales);
}

static PyObject *dequantize(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *dst_object = NULL, *src_object = NULL, *scales_object = NULL, *block_object = NULL;
    npar_tensor dst, src, scales;
    int64_t block[2];
    if (!PyArg_UnpackTuple(args, "dequantize", 4, 4, &dst_object, &src_object, &scales_object,
                           &block_object) ||
        npar_read_integers(block, 2, block_object, "block") < 0 ||
        npar_read_tensor(&scales, scales_object) < 0 ||
        prepare_write(&dst, dst_object, &src, src_object) < 0 || check_scales(&dst, &src, &scales, block) < 0)
        return NULL;
    npar_matrix to = npar_matrix_of(&dst.view), from = npar_matrix_of(&src.view);
    npar_scale scale = {npar_matrix_of(&scales.view), block[0], block[1], 0, 0};
    unlocked state;
    unlock(&state, npar_view_count(&src.view));
    npar_matrix_dequantize(&to, &from, src.view.shape[0], src.view.shape[1], &scale);
    return relock(&state) < 0 ? NULL : Py_NewRef(dst_object);
}

static PyMethodDef methods[] = {
    {"copy", copy, METH_VARARGS, "copy($module, dst, src, /)\n--\n\nSee neuronpar.copy."},
    {"same_bytes", same_bytes, METH_VARARGS,
     "same_bytes($module, a, b, /)\n--\n\nWhether two tensors have the same type, shape and bits, whatever "
     "their strides."},
    {"fingerprint", fingerprint, METH_VARARGS,
     "fingerprint($module, x, offset, shape, /)\n--\n\nSee neuronpar.fingerprint."},
    {"dequantize", dequantize, METH_VARARGS,
     "dequantize($module, dst, src, scales, block, /)\n--\n\nSee neuronpar.ops.dequantize."},
    {NULL, NULL, 0, NULL},
};

int npar_add_arrays(PyObject *module) {
    if (npar_add_settings(module) < 0 || npar_add_tensors(module) < 0 || npar_add_shards(module) < 0 ||
        npar_add_lowrank(module) < 0 || npar_add_deltas(module) < 0)
        return -1;
    return PyModule_AddFunctions(module, methods);
}
