/* shard and unshard: the same cut of a whole tensor, copied in either direction.
 *
 * The axis is `groups` equal runs (Megatron's partition_stride). Each shard holds its part of every run. */
#include "python/arrays.h"

#include <string.h>

/* Up to this many shards are kept on the stack: allocating would be much of a small call. */
enum { FEW_SHARDS = 8 };

typedef struct {
    npar_tensor tensor;
    int64_t start, size; /* along the axis, counted over all groups */
} shard_slot;

typedef struct {
    npar_tensor whole;
    PyObject *held; /* a tuple of the shards, which no other thread can change */
    shard_slot *shards, *few;
    Py_ssize_t count, groups;
    int axis;
} cut;

static void release(cut *self) {
    Py_XDECREF(self->held);
    if (self->shards != self->few) PyMem_Free(self->shards);
}

static int reserve(cut *self, Py_ssize_t count) {
    self->count = count;
    self->shards = count <= FEW_SHARDS ? self->few : PyMem_New(shard_slot, (size_t)count);
    if (!self->shards) PyErr_NoMemory();
    return self->shards ? 0 : -1;
}

static int read_axis(cut *self, int rank, PyObject *axis_object, PyObject *stride_object) {
    Py_ssize_t axis = PyNumber_AsSsize_t(axis_object, NULL);
    if (axis == -1 && PyErr_Occurred()) return -1;
    self->groups = PyNumber_AsSsize_t(stride_object, PyExc_ValueError);
    if (self->groups == -1 && PyErr_Occurred()) return -1;
    if (axis < -rank || axis >= rank) {
        PyErr_Format(PyExc_ValueError, "axis %R does not exist in a tensor with %d axes", axis_object, rank);
        return -1;
    }
    if (self->groups < 1) {
        PyErr_Format(PyExc_ValueError, "stride must be at least 1, not %zd", self->groups);
        return -1;
    }
    self->axis = (int)(axis < 0 ? axis + rank : axis);
    return 0;
}

/* Takes a tuple of tensors from a list or any other iterable, but not from a tensor's own rows. */
static int hold(cut *self, PyObject *tensors, const char *name) {
    if (!PyList_Check(tensors) && !PyTuple_Check(tensors) && PyObject_HasAttrString(tensors, "shape")) {
        PyErr_Format(PyExc_TypeError, "%s must be a list of tensors, not one %R", name, Py_TYPE(tensors));
        return -1;
    }
    self->held = PySequence_Tuple(tensors);
    return self->held ? 0 : -1;
}

static void shape_with(int64_t *shape, const npar_view *view, int axis, int64_t size) {
    memcpy(shape, view->shape, (size_t)view->rank * sizeof *shape);
    shape[axis] = size;
}

static int run_cut(const cut *self, bool to_shards) {
    npar_pair few[FEW_SHARDS];
    npar_pair *pairs = self->count <= FEW_SHARDS ? few : PyMem_New(npar_pair, (size_t)self->count);
    if (!pairs) {
        PyErr_NoMemory();
        return -1;
    }
    if (!to_shards) npar_view_advise_huge_pages(&self->whole.view);
    for (Py_ssize_t i = 0; i < self->count; i++) {
        const shard_slot *shard = &self->shards[i];
        if (to_shards) npar_view_advise_huge_pages(&shard->tensor.view);
        int64_t start = shard->start / self->groups, length = shard->size / self->groups;
        npar_view_cut(to_shards ? &pairs[i].src : &pairs[i].dst, &self->whole.view, self->axis, self->groups,
                      start, length);
        npar_view_cut(to_shards ? &pairs[i].dst : &pairs[i].src, &shard->tensor.view, self->axis,
                      self->groups, 0, length);
    }
    int status = npar_run_copies(pairs, self->count);
    if (pairs != few) PyMem_Free(pairs);
    return status;
}

/* ---- shard ---- */

static int refuse_parts(const cut *self, PyObject *parts, const char *rule) {
    const npar_view *view = &self->whole.view;
    PyObject *shape = npar_tuple_of(view->shape, view->rank);
    if (shape)
        PyErr_Format(PyExc_ValueError,
                     "cannot cut axis %d of shape %R into parts=%R with stride=%zd: %s %lld", self->axis,
                     shape, parts, self->groups, rule, (long long)view->shape[self->axis]);
    Py_XDECREF(shape);
    return -1;
}

static int read_equal_parts(cut *self, PyObject *parts) {
    int64_t total = self->whole.view.shape[self->axis];
    Py_ssize_t count = PyNumber_AsSsize_t(parts, NULL);
    if (count == -1 && PyErr_Occurred()) return -1;
    if (count < 1 || total % count != 0 || total / count % self->groups != 0)
        return refuse_parts(self, parts, "parts times stride must be positive and divide");
    if (reserve(self, count) < 0) return -1;
    for (Py_ssize_t i = 0; i < count; i++) {
        self->shards[i].start = i * (total / count);
        self->shards[i].size = total / count;
    }
    return 0;
}

static int read_listed_parts(cut *self, PyObject *parts, Py_ssize_t count) {
    int64_t *sizes = PyMem_New(int64_t, (size_t)count), total = self->whole.view.shape[self->axis], start = 0;
    if (!sizes) PyErr_NoMemory();
    int status = !sizes || reserve(self, count) < 0 ? -1 : npar_read_integers(sizes, count, parts, "parts");
    Py_ssize_t i = 0;
    for (; status == 0 && i < count; start += sizes[i++]) {
        if (sizes[i] < 0 || sizes[i] > total - start || sizes[i] % self->groups != 0) break;
        self->shards[i].start = start;
        self->shards[i].size = sizes[i];
    }
    PyMem_Free(sizes);
    if (status == 0 && (count == 0 || i < count || start != total))
        return refuse_parts(self, parts, "the sizes must be multiples of stride that add up to");
    return status;
}

static int read_parts(cut *self, PyObject *parts) {
    Py_ssize_t count = PySequence_Check(parts) ? PySequence_Size(parts) : -1;
    if (count >= 0) return read_listed_parts(self, parts, count);
    PyErr_Clear(); /* a scalar tensor is a sequence with no length */
    return read_equal_parts(self, parts);
}

static int keep_only(cut *self, PyObject *rank_object) {
    Py_ssize_t rank = PyNumber_AsSsize_t(rank_object, NULL);
    if (rank == -1 && PyErr_Occurred()) return -1;
    if (rank < 0 || rank >= self->count) {
        PyErr_Format(PyExc_ValueError, "rank %R does not exist among %zd parts", rank_object, self->count);
        return -1;
    }
    self->shards[0].start = self->shards[rank].start;
    self->shards[0].size = self->shards[rank].size;
    self->count = 1;
    return 0;
}

static int allocate_shards(cut *self) {
    self->held = PyTuple_New(self->count);
    for (Py_ssize_t i = 0; self->held && i < self->count; i++) {
        int64_t shape[NPAR_MAX_RANK];
        shape_with(shape, &self->whole.view, self->axis, self->shards[i].size);
        PyObject *shard = npar_new_tensor(&self->shards[i].tensor, &self->whole, shape);
        if (!shard || PyTuple_SetItem(self->held, i, shard) < 0) return -1;
    }
    return self->held ? 0 : -1;
}

static int adopt_shards(cut *self, PyObject *out) {
    if (hold(self, out, "out") < 0) return -1;
    if (PyTuple_Size(self->held) != self->count) {
        PyErr_Format(PyExc_ValueError, "out has %zd tensors for %zd parts", PyTuple_Size(self->held),
                     self->count);
        return -1;
    }
    for (Py_ssize_t i = 0; i < self->count; i++) {
        npar_tensor *shard = &self->shards[i].tensor;
        int64_t shape[NPAR_MAX_RANK];
        shape_with(shape, &self->whole.view, self->axis, self->shards[i].size);
        if (npar_read_tensor(shard, PyTuple_GetItem(self->held, i)) < 0 ||
            npar_check_destination(shard, shape, self->whole.view.rank) < 0 ||
            npar_check_transfer(shard, &self->whole) < 0)
            return -1;
        for (Py_ssize_t other = 0; other < i; other++) {
            if (!npar_views_overlap(&shard->view, &self->shards[other].tensor.view)) continue;
            PyErr_Format(PyExc_ValueError, "out[%zd] and out[%zd] overlap in memory", other, i);
            return -1;
        }
    }
    for (Py_ssize_t i = 0; i < self->count; i++)
        if (npar_mark_written(&self->shards[i].tensor) < 0) return -1;
    return 0;
}

static PyObject *shard(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *whole = NULL, *parts = NULL, *axis = NULL, *stride = NULL, *out = NULL, *rank = NULL;
    if (!PyArg_UnpackTuple(args, "shard", 5, 6, &whole, &parts, &axis, &stride, &out, &rank)) return NULL;
    shard_slot few[FEW_SHARDS];
    cut self = {.few = few};
    bool failed = npar_read_tensor(&self.whole, whole) < 0 ||
                  read_axis(&self, self.whole.view.rank, axis, stride) < 0 || read_parts(&self, parts) < 0 ||
                  (rank && keep_only(&self, rank) < 0) ||
                  (out == Py_None ? allocate_shards(&self) : adopt_shards(&self, out)) < 0 ||
                  run_cut(&self, true) < 0;
    PyObject *result = failed ? NULL : PySequence_List(self.held);
    release(&self);
    return result;
}

/* ---- unshard ---- */

static int refuse_shard(const cut *self, Py_ssize_t index) {
    const npar_view *first = &self->shards[0].tensor.view, *view = &self->shards[index].tensor.view;
    PyObject *expected = npar_tuple_of(first->shape, first->rank),
             *shape = npar_tuple_of(view->shape, view->rank);
    if (expected && shape)
        PyErr_Format(
            PyExc_ValueError,
            "cannot join shard %zd, of shape %R, along axis %d: its size there must be a multiple of "
            "stride=%zd, and its other sizes those of shard 0, of shape %R",
            index, shape, self->axis, self->groups, expected);
    Py_XDECREF(expected);
    Py_XDECREF(shape);
    return -1;
}

/* Also gives the shape of the whole. */
static int read_shards(cut *self, PyObject *shards, PyObject *axis, PyObject *stride, int64_t *shape) {
    if (hold(self, shards, "shards") < 0 || reserve(self, PyTuple_Size(self->held)) < 0) return -1;
    if (self->count < 1) {
        PyErr_SetString(PyExc_ValueError, "there are no shards to join");
        return -1;
    }
    for (Py_ssize_t i = 0; i < self->count; i++)
        if (npar_read_tensor(&self->shards[i].tensor, PyTuple_GetItem(self->held, i)) < 0) return -1;
    const npar_view *first = &self->shards[0].tensor.view;
    if (read_axis(self, first->rank, axis, stride) < 0) return -1;
    int64_t total = 0;
    for (Py_ssize_t i = 0; i < self->count; i++) {
        const npar_view *view = &self->shards[i].tensor.view;
        bool fits = view->rank == first->rank && view->shape[self->axis] % self->groups == 0;
        for (int other = 0; fits && other < view->rank; other++)
            fits = other == self->axis || view->shape[other] == first->shape[other];
        if (!fits) return refuse_shard(self, i);
        self->shards[i].start = total;
        self->shards[i].size = view->shape[self->axis];
        if (__builtin_add_overflow(total, view->shape[self->axis], &total)) return refuse_shard(self, i);
    }
    shape_with(shape, first, self->axis, total);
    return 0;
}

static PyObject *allocate_whole(cut *self, const int64_t *shape) {
    const npar_tensor *first = &self->shards[0].tensor;
    for (Py_ssize_t i = 1; i < self->count; i++)
        if (self->shards[i].tensor.dtype != first->dtype)
            return PyErr_Format(PyExc_TypeError,
                                "shard %zd is %S but shard 0 is %S; give out= to choose a type", i,
                                self->shards[i].tensor.dtype, first->dtype);
    return npar_new_tensor(&self->whole, first, shape);
}

static PyObject *adopt_whole(cut *self, const int64_t *shape, PyObject *out) {
    if (npar_read_tensor(&self->whole, out) < 0 ||
        npar_check_destination(&self->whole, shape, self->shards[0].tensor.view.rank) < 0)
        return NULL;
    for (Py_ssize_t i = 0; i < self->count; i++)
        if (npar_check_transfer(&self->whole, &self->shards[i].tensor) < 0) return NULL;
    return npar_mark_written(&self->whole) < 0 ? NULL : Py_NewRef(out);
}

static PyObject *unshard(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *shards = NULL, *axis = NULL, *stride = NULL, *out = NULL, *result = NULL;
    if (!PyArg_UnpackTuple(args, "unshard", 4, 4, &shards, &axis, &stride, &out)) return NULL;
    shard_slot few[FEW_SHARDS];
    cut self = {.few = few};
    int64_t shape[NPAR_MAX_RANK];
    if (read_shards(&self, shards, axis, stride, shape) == 0)
        result = out == Py_None ? allocate_whole(&self, shape) : adopt_whole(&self, shape, out);
    if (result && run_cut(&self, false) < 0) Py_CLEAR(result);
    release(&self);
    return result;
}

static PyMethodDef methods[] = {
    {"shard", shard, METH_VARARGS,
     "shard(x, parts, axis, stride, out[, rank]): see neuronpar.shard and shard_of."},
    {"unshard", unshard, METH_VARARGS,
     "unshard($module, shards, axis, stride, out, /)\n--\n\nSee neuronpar.unshard."},
    {NULL, NULL, 0, NULL},
};

int npar_add_shards(PyObject *module) { return PyModule_AddFunctions(module, methods); }
