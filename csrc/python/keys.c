/* Grouping and numbering on the id map, behind `dedup` and the synchronizers' id tables. */
#include "python/module.h"

#include <stdbool.h>

/* Only for the layout of an array, so NumPy's table of functions need not be imported. */
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <numpy/ndarraytypes.h>

#include "core/idmap.h"
#include "python/slice.h"

/* The caller frees `map->slots` with PyMem_Free. */
static int allocate_map(npar_idmap *map, Py_ssize_t keys) {
    size_t count = npar_idmap_slots((size_t)keys);
    npar_idmap_slot *slots = count ? PyMem_Malloc(count * sizeof *slots) : NULL;
    if (!slots) {
        PyErr_NoMemory();
        return -1;
    }
    *map = npar_idmap_over(slots, count);
    return 0;
}

static int set_index(PyObject *list, Py_ssize_t at, int64_t index) {
    PyObject *number = PyLong_FromLongLong(index);
    return number ? PyList_SetItem(list, at, number) : -1; /* steals `number` */
}

/* An item's key, or UINT64_MAX with an exception set. */
typedef uint64_t key_function(PyObject *item, const void *context);

static PyObject *find_lasts(PyObject *sequence, key_function *key_of, const void *context) {
    npar_idmap map = {0};
    PyObject *items = PySequence_Tuple(sequence);
    if (!items) return NULL;
    Py_ssize_t count = PyTuple_Size(items);
    PyObject *lasts = allocate_map(&map, count) < 0 ? NULL : PyList_New(count);
    for (Py_ssize_t at = count - 1; lasts && at >= 0; at--) {
        uint64_t key = key_of(PyTuple_GetItem(items, at), context);
        bool failed = key == UINT64_MAX && PyErr_Occurred();
        if (failed || set_index(lasts, at, npar_idmap_intern(&map, key, at)) < 0) Py_CLEAR(lasts);
    }
    PyMem_Free(map.slots);
    Py_DECREF(items);
    return lasts;
}

static uint64_t value_of(PyObject *number, const void *Py_UNUSED(context)) {
    return PyLong_AsUnsignedLongLong(number);
}

static PyObject *last_alike(PyObject *Py_UNUSED(module), PyObject *keys) {
    return find_lasts(keys, value_of, NULL);
}

static uint64_t identity_of(PyObject *object, const void *Py_UNUSED(context)) { return (uintptr_t)object; }

static PyObject *last_identical(PyObject *Py_UNUSED(module), PyObject *objects) {
    return find_lasts(objects, identity_of, NULL);
}

typedef struct {
    PyObject *ndarray;  /* NumPy's array type, if NumPy has been imported */
    PyObject *data_ptr; /* the name of torch's method */
} Libraries;

/* Where a tensor's elements start. One that has no memory gets the address of its object. */
static uint64_t address_of(PyObject *tensor, const void *context) {
    const Libraries *known = context;
    if (known->ndarray && PyType_Check(known->ndarray) &&
        PyObject_TypeCheck(tensor, (PyTypeObject *)known->ndarray))
        return (uintptr_t)PyArray_DATA((PyArrayObject *)tensor);
    PyObject *number = PyObject_CallMethodObjArgs(tensor, known->data_ptr, NULL);
    if (!number && !PyErr_ExceptionMatches(PyExc_RuntimeError)) return UINT64_MAX;
    if (!number) PyErr_Clear(); /* torch's answer for a tensor without storage */
    uint64_t address = number ? PyLong_AsUnsignedLongLong(number) : 0;
    Py_XDECREF(number);
    return address ? address : (uintptr_t)tensor;
}

static PyObject *last_at_address(PyObject *Py_UNUSED(module), PyObject *tensors) {
    Libraries known = {0};
    PyObject *numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy"); /* borrowed */
    if (numpy && numpy != Py_None && !(known.ndarray = PyObject_GetAttrString(numpy, "ndarray"))) return NULL;
    known.data_ptr = PyUnicode_InternFromString("data_ptr");
    PyObject *lasts = known.data_ptr ? find_lasts(tensors, address_of, &known) : NULL;
    Py_XDECREF(known.data_ptr);
    Py_XDECREF(known.ndarray);
    return lasts;
}

/* Lists the names that lead a group, in code-point order. */
static PyObject *sorted_leaders(PyObject *names, const Py_ssize_t *leaders, Py_ssize_t count) {
    PyObject *sorted = PyList_New(0);
    for (Py_ssize_t at = 0; sorted && at < count; at++)
        if (leaders[at] == at && PyList_Append(sorted, PyTuple_GetItem(names, at)) < 0) Py_CLEAR(sorted);
    if (sorted && PyList_Sort(sorted) < 0) Py_CLEAR(sorted);
    return sorted;
}

/* Each entry's id: the place of its leader's name in `sorted`, found by the name's address. */
static PyObject *leader_places(PyObject *names, const Py_ssize_t *leaders, Py_ssize_t count,
                               PyObject *sorted) {
    npar_idmap map = {0};
    PyObject *ids = allocate_map(&map, count) < 0 ? NULL : PyList_New(count);
    for (Py_ssize_t id = 0, groups = PyList_Size(sorted); ids && id < groups; id++)
        npar_idmap_intern(&map, (uintptr_t)PyList_GetItem(sorted, id), id);
    for (Py_ssize_t at = 0; ids && at < count; at++) {
        uintptr_t name = (uintptr_t)PyTuple_GetItem(names, leaders[at]);
        if (set_index(ids, at, npar_idmap_intern(&map, name, 0)) < 0) Py_CLEAR(ids);
    }
    PyMem_Free(map.slots);
    return ids;
}

static int read_leaders(Py_ssize_t *leaders, PyObject *list, Py_ssize_t count) {
    if (PyList_Size(list) != count) {
        PyErr_Format(PyExc_ValueError, "%zd names cannot have %zd leaders", count, PyList_Size(list));
        return -1;
    }
    for (Py_ssize_t at = count - 1; at >= 0; at--) {
        Py_ssize_t leader = leaders[at] = PyLong_AsSsize_t(PyList_GetItem(list, at));
        if (leader == -1 && PyErr_Occurred()) return -1;
        if (leader < at || leader >= count || leaders[leader] != leader) {
            PyErr_Format(PyExc_ValueError, "entry %zd follows %zd, which is not last in a group", at, leader);
            return -1;
        }
    }
    return 0;
}

static PyObject *number_groups(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *names, *list, *sorted = NULL, *ids = NULL, *result = NULL;
    if (!PyArg_ParseTuple(args, "O!O!:number_groups", &PyTuple_Type, &names, &PyList_Type, &list))
        return NULL;
    Py_ssize_t count = PyTuple_Size(names), *leaders = PyMem_New(Py_ssize_t, count);
    if (!leaders) return PyErr_NoMemory();
    if (read_leaders(leaders, list, count) == 0) sorted = sorted_leaders(names, leaders, count);
    if (sorted) ids = leader_places(names, leaders, count, sorted);
    if (ids) result = PyTuple_Pack(2, ids, sorted);
    Py_XDECREF(ids);
    Py_XDECREF(sorted);
    PyMem_Free(leaders);
    return result;
}

static PyMethodDef functions[] = {
    {"last_at_address", last_at_address, METH_O,
     "last_at_address(tensors, /)\n--\n\nFor each array or tensor, the last position of one that starts "
     "there."},
    {"last_alike", last_alike, METH_O,
     "last_alike(keys, /)\n--\n\nFor each unsigned 64-bit key, the position of the last key equal to it."},
    {"last_identical", last_identical, METH_O,
     "last_identical(objects, /)\n--\n\nFor each object, the last position of that very object."},
    {"number_groups", number_groups, METH_VARARGS,
     "number_groups(names, leaders, /)\n--\n\n"
     "Numbers groups in the order of their names: returns each entry's id and each id's name.\n\n"
     "An entry's leader is the position of the last entry of its group, which gives the group its name."},
    {0},
};

int npar_add_keys(PyObject *module) {
    return PyModule_AddFunctions(module, functions) < 0 ? -1 : npar_add_slice(module);
}
