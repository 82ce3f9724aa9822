/* Reads and allocates NumPy arrays and torch tensors.
 *
 * neuronpar.ops.tensors.describe decides what is accepted and words the refusals. Calling it costs more than
 * a small copy, so plain arrays and tensors, of a type that it has accepted before, are read here instead:
 * through NumPy's C API, and through DLPack where torch offers that. */
#include "python/arrays.h"

#define NPY_NO_DEPRECATED_API NPY_1_25_API_VERSION
#define NPY_TARGET_VERSION NPY_1_25_API_VERSION /* also that of 1.26 */
#include <numpy/arrayobject.h>

#include "python/dlpack.h"

enum { MAX_KNOWN_TYPES = 128, DLPACK_KEYS = 1 << 24, DTYPE_CODE_FIELD = 2 };

/* Set by the bind functions, and kept for the life of the process, as NumPy's own API table is. */
static PyObject *describe, *tensor_type, *parameter_type, *torch_mark_written;
static PyObject *is_neg, *new_empty, *storage_offset, *untyped_storage; /* torch.Tensor's methods */
static PyObject *dtype_name;
static const dlpack_api *dlpack;

static struct {
    long key; /* NumPy's number for the type, or what `torch_key` gives */
    PyObject *dtype;
    npar_dtype code;
} known_types[MAX_KNOWN_TYPES];
static int known_type_count;

static bool recall_type(npar_tensor *tensor, long key) {
    for (int i = 0; i < known_type_count; i++) {
        if (known_types[i].key != key) continue;
        tensor->dtype = known_types[i].dtype;
        tensor->view.dtype = known_types[i].code;
        return true;
    }
    return false;
}

static void remember_type(npar_tensor *tensor, long key) {
    if (key < 0 || known_type_count == MAX_KNOWN_TYPES || recall_type(tensor, key)) return;
    known_types[known_type_count].key = key;
    known_types[known_type_count].dtype = Py_NewRef(tensor->dtype);
    known_types[known_type_count++].code = tensor->view.dtype;
}

/* Each of the two quick readers says whether it succeeded, and sets `key` if it could have, had it known the
 * element type. Neither leaves an exception. */
static bool read_array(npar_tensor *tensor, long *key) {
    PyArrayObject *array = (PyArrayObject *)tensor->object;
    if (!PyArray_ISNOTSWAPPED(array) || PyArray_NDIM(array) > NPAR_MAX_RANK) return false;
    *key = PyArray_TYPE(array);
    if (!recall_type(tensor, *key)) return false;
    tensor->writable = PyArray_ISWRITEABLE(array);
    tensor->view.data = PyArray_BYTES(array);
    tensor->view.rank = PyArray_NDIM(array);
    for (int axis = 0; axis < tensor->view.rank; axis++) {
        tensor->view.shape[axis] = PyArray_DIM(array, axis);
        tensor->view.strides[axis] = PyArray_STRIDE(array, axis);
    }
    return true;
}

/* What a method returns as an integer, or -1. */
static long long ask(PyObject *object, PyObject *method) {
    PyObject *answer = PyObject_CallFunctionObjArgs(method, object, NULL);
    long long value = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    if (value == -1) PyErr_Clear();
    return value;
}

/* DLPack does not say how large the storage is, and that can be shrunk or freed under a tensor, as by FSDP.
 */
static bool has_memory(const npar_tensor *tensor) {
    const npar_view *view = &tensor->view;
    PyObject *storage = PyObject_CallFunctionObjArgs(untyped_storage, tensor->object, NULL);
    Py_ssize_t held = storage ? PyObject_Size(storage) : -1; /* in bytes, and quicker than nbytes() */
    Py_XDECREF(storage);
    if (held < 0) PyErr_Clear();
    long long offset = ask(tensor->object, storage_offset);
    int64_t size = npar_dtype_size(view->dtype), start = 0, last = 0;
    if (offset < 0 || __builtin_mul_overflow(offset, size, &start) || !npar_view_is_countable(view))
        return false;
    for (int axis = 0; axis < view->rank; axis++) last += (view->shape[axis] - 1) * view->strides[axis];
    return (uintptr_t)view->data != (uintptr_t)start && start <= held && last + size <= held - start;
}

/* DLPack's codes tell the wider types apart, but torch describes uint4 as it does uint8. -1 on failure. */
static long torch_key(PyObject *object, const dlpack_tensor *found) {
    /* Odd, so that it is no address. */
    if (found->type_bits > 8) return DLPACK_KEYS | found->type_code << 9 | found->type_bits << 1 | 1;
    PyObject *dtype = PyObject_GetAttr(object, dtype_name);
    long key = dtype ? (long)(uintptr_t)dtype : -1;
    if (!dtype) PyErr_Clear();
    Py_XDECREF(dtype); /* torch keeps it for good */
    return key;
}

static bool read_torch(npar_tensor *tensor, long *key, bool is_new) {
    dlpack_tensor found;
    if (dlpack->describe(tensor->object, &found) != 0) {
        PyErr_Clear();
        return false;
    }
    /* DLPack has no word for torch's lazy conjugation and negation. */
    if (found.device_type != DLPACK_CPU || found.type_code == DLPACK_COMPLEX || found.type_lanes != 1 ||
        found.rank > NPAR_MAX_RANK || (found.rank > 0 && !found.strides))
        return false;
    *key = torch_key(tensor->object, &found);
    if (!recall_type(tensor, *key)) return false;
    tensor->writable = true;
    tensor->view.data = (char *)((uintptr_t)found.data + found.byte_offset);
    tensor->view.rank = found.rank;
    for (int axis = 0; axis < found.rank; axis++) {
        tensor->view.shape[axis] = found.shape[axis];
        if (__builtin_mul_overflow(found.strides[axis], npar_dtype_size(tensor->view.dtype),
                                   &tensor->view.strides[axis]))
            return false;
    }
    /* Nobody has had the chance to negate a new tensor, or to shrink its storage. */
    if (is_new) return tensor->view.data != NULL;
    return ask(tensor->object, is_neg) == 0 && has_memory(tensor);
}

static int read_description(npar_tensor *tensor, PyObject *description) {
    unsigned long long address = 0;
    PyObject *shape = NULL, *strides = NULL;
    int writable = 0;
    if (!PyArg_ParseTuple(description, "KO!O!O!p", &address, &PyTuple_Type, &tensor->dtype, &PyTuple_Type,
                          &shape, &PyTuple_Type, &strides, &writable))
        return -1;
    PyObject *code = PyTuple_GetItem(tensor->dtype, DTYPE_CODE_FIELD);
    long number = code ? PyLong_AsLong(code) : -1;
    if (number == -1) return -1;
    Py_ssize_t rank = PyTuple_Size(shape);
    if (rank > NPAR_MAX_RANK) {
        PyErr_Format(PyExc_ValueError, "a tensor has %zd axes; the most is %d", rank, NPAR_MAX_RANK);
        return -1;
    }
    tensor->writable = writable;
    tensor->view.data = (char *)(uintptr_t)address;
    tensor->view.dtype = (npar_dtype)number;
    tensor->view.rank = (int)rank;
    if (npar_read_integers(tensor->view.shape, rank, shape, "shape") < 0) return -1;
    return npar_read_integers(tensor->view.strides, rank, strides, "strides");
}

static int read_tensor(npar_tensor *tensor, PyObject *object, bool is_new) {
    if (!describe) {
        PyErr_SetString(PyExc_RuntimeError, "import neuronpar.ops before calling the array kernels");
        return -1;
    }
    if (PyArray_ImportNumPyAPI() < 0) return -1;
    long key = -1;
    tensor->object = object;
    PyObject *type = (PyObject *)Py_TYPE(object);
    bool plain_torch = dlpack && (type == tensor_type || type == parameter_type);
    tensor->is_torch = plain_torch || !PyArray_Check(object);
    bool quick = plain_torch ? read_torch(tensor, &key, is_new)
                             : PyArray_CheckExact(object) && read_array(tensor, &key);
    if (!quick) {
        PyObject *description = PyObject_CallFunctionObjArgs(describe, object, NULL);
        int status = description ? read_description(tensor, description) : -1;
        Py_XDECREF(description);
        if (status < 0) return -1;
        remember_type(tensor, key);
    }
    if (npar_view_is_countable(&tensor->view)) return 0;
    PyErr_SetString(PyExc_ValueError, "a tensor's shape and strides span more than 2**59 bytes");
    return -1;
}

int npar_read_tensor(npar_tensor *tensor, PyObject *object) { return read_tensor(tensor, object, false); }

static PyObject *new_array(const npar_tensor *model, const int64_t *shape) {
    npy_intp dimensions[NPAR_MAX_RANK];
    for (int axis = 0; axis < model->view.rank; axis++) dimensions[axis] = shape[axis];
    PyArray_Descr *type = PyArray_DESCR((PyArrayObject *)model->object);
    Py_INCREF((PyObject *)type); /* stolen by the call */
    return PyArray_NewFromDescr(&PyArray_Type, type, model->view.rank, dimensions, NULL, NULL, 0, NULL);
}

static PyObject *new_torch(const npar_tensor *model, const int64_t *shape) {
    /* torch parses separate sizes faster than a tuple of them. */
    PyObject *args = PyTuple_New(1 + model->view.rank);
    for (int i = 0; args && i <= model->view.rank; i++) {
        PyObject *item = i == 0 ? Py_NewRef(model->object) : PyLong_FromLongLong(shape[i - 1]);
        if (!item || PyTuple_SetItem(args, i, item) < 0) Py_CLEAR(args);
    }
    PyObject *result = args ? PyObject_Call(new_empty, args, NULL) : NULL;
    Py_XDECREF(args);
    return result;
}

PyObject *npar_new_tensor(npar_tensor *tensor, const npar_tensor *model, const int64_t *shape) {
    PyObject *result = model->is_torch ? new_torch(model, shape) : new_array(model, shape);
    if (!result || read_tensor(tensor, result, true) < 0 ||
        npar_check_destination(tensor, shape, model->view.rank) < 0 ||
        npar_check_transfer(tensor, model) < 0) {
        Py_XDECREF(result);
        return NULL;
    }
    return result;
}

int npar_mark_written(const npar_tensor *tensor) {
    if (!tensor->is_torch) return 0;
    PyObject *tensors = PyTuple_Pack(1, tensor->object);
    PyObject *result = tensors ? PyObject_CallFunctionObjArgs(torch_mark_written, tensors, NULL) : NULL;
    Py_XDECREF(tensors);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

PyObject *npar_tuple_of(const int64_t *values, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *item = PyLong_FromLongLong(values[i]);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

int npar_read_integers(int64_t *values, Py_ssize_t count, PyObject *sequence, const char *name) {
    if (!PySequence_Check(sequence)) {
        PyErr_Format(PyExc_TypeError, "%s must be a sequence of integers, not %R", name, sequence);
        return -1;
    }
    Py_ssize_t length = PySequence_Size(sequence);
    if (length >= 0 && length != count)
        PyErr_Format(PyExc_ValueError, "%s %R has %zd entries, but %zd are needed", name, sequence, length,
                     count);
    if (length != count) return -1;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PySequence_GetItem(sequence, i);
        values[i] = item ? PyNumber_AsSsize_t(item, PyExc_ValueError) : -1;
        Py_XDECREF(item);
        if (values[i] == -1 && PyErr_Occurred()) return -1;
    }
    return 0;
}

static void replace(PyObject **slot, PyObject *value) {
    PyObject *old = *slot;
    *slot = Py_NewRef(value);
    Py_XDECREF(old);
}

static int find_method(PyObject **slot, PyObject *type, const char *name) {
    PyObject *method = PyObject_GetAttrString(type, name);
    if (!method) return -1;
    replace(slot, method);
    Py_DECREF(method);
    return 0;
}

static PyObject *bind_describe(PyObject *Py_UNUSED(module), PyObject *function) {
    replace(&describe, function);
    Py_RETURN_NONE;
}

static PyObject *bind_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *tensor = NULL, *parameter = NULL, *capsule = NULL, *mark_written = NULL;
    if (!PyArg_ParseTuple(args, "(OO)OO", &tensor, &parameter, &capsule, &mark_written) ||
        find_method(&is_neg, tensor, "is_neg") < 0 || find_method(&new_empty, tensor, "new_empty") < 0 ||
        find_method(&storage_offset, tensor, "storage_offset") < 0 ||
        find_method(&untyped_storage, tensor, "untyped_storage") < 0)
        return NULL;
    if (!dtype_name) dtype_name = PyUnicode_InternFromString("dtype");
    if (!dtype_name) return NULL;
    replace(&tensor_type, tensor);
    replace(&parameter_type, parameter);
    replace(&torch_mark_written, mark_written);
    const dlpack_api *api = PyCapsule_IsValid(capsule, DLPACK_CAPSULE_NAME)
                                ? PyCapsule_GetPointer(capsule, DLPACK_CAPSULE_NAME)
                                : NULL;
    dlpack = api && api->major == DLPACK_MAJOR && api->describe ? api : NULL;
    Py_RETURN_NONE;
}

static PyObject *advise_huge_pages(PyObject *Py_UNUSED(module), PyObject *object) {
    npar_tensor tensor;
    if (npar_read_tensor(&tensor, object) < 0) return NULL;
    npar_view_advise_allocation(&tensor.view);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"bind_describe", bind_describe, METH_O,
     "bind_describe($module, describe, /)\n--\n\nNames the function that describes or refuses any object."},
    {"bind_torch", bind_torch, METH_VARARGS,
     "bind_torch($module, plain_types, dlpack_api, mark_written, /)\n--\n\nOpens the quick "
     "path to torch."},
    {"advise_huge_pages", advise_huge_pages, METH_O,
     "advise_huge_pages($module, x, /)\n--\n\nAsks for huge pages under a new, contiguous tensor."},
    {NULL, NULL, 0, NULL},
};

int npar_add_tensors(PyObject *module) { return PyModule_AddFunctions(module, methods); }
