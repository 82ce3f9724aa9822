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

/* NumPy's array type, or NULL with no exception if NumPy has not been imported. */
static PyObject *array_type(void) {
    PyObject *numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy"); /* borrowed */
    return numpy && numpy != Py_None ? PyObject_GetAttrString(numpy, "ndarray") : NULL;
}

static PyObject *address_of(PyObject *tensor, PyObject *ndarray, PyObject *data_ptr) {
    if (ndarray && PyType_Check(ndarray) && PyObject_TypeCheck(tensor, (PyTypeObject *)ndarray))
        return PyLong_FromVoidPtr(PyArray_DATA((PyArrayObject *)tensor));
    PyObject *address = PyObject_CallMethodObjArgs(tensor, data_ptr, NULL);
    if (address || !PyErr_ExceptionMatches(PyExc_RuntimeError)) return address;
    PyErr_Clear(); /* torch's answer for a tensor that has no storage */
    return PyLong_FromLong(0);
}

static PyObject *addresses(PyObject *Py_UNUSED(module), PyObject *sequence) {
    PyObject *tensors = PySequence_Tuple(sequence), *ndarray = tensors ? array_type() : NULL;
    PyObject *data_ptr = PyErr_Occurred() ? NULL : PyUnicode_InternFromString("data_ptr");
    Py_ssize_t count = data_ptr ? PyTuple_Size(tensors) : 0;
    PyObject *result = data_ptr ? PyList_New(count) : NULL;
    for (Py_ssize_t at = 0; result && at < count; at++) {
        PyObject *address = address_of(PyTuple_GetItem(tensors, at), ndarray, data_ptr);
        if (!address || PyList_SetItem(result, at, address) < 0) Py_CLEAR(result);
    }
    Py_XDECREF(data_ptr);
    Py_XDECREF(ndarray);
    Py_XDECREF(tensors);
    return result;
}

static PyObject *find_lasts(PyObject *sequence, bool by_identity) {
    npar_idmap map = {0};
    PyObject *keys = PySequence_Tuple(sequence);
    if (!keys) return NULL;
    Py_ssize_t count = PyTuple_Size(keys);
    PyObject *lasts = allocate_map(&map, count) < 0 ? NULL : PyList_New(count);
    for (Py_ssize_t at = count - 1; lasts && at >= 0; at--) {
        PyObject *item = PyTuple_GetItem(keys, at); /* borrowed */
        uint64_t key = by_identity ? (uintptr_t)item : PyLong_AsUnsignedLongLong(item);
        if ((key == UINT64_MAX && PyErr_Occurred()) ||
            set_index(lasts, at, npar_idmap_intern(&map, key, at)) < 0)
            Py_CLEAR(lasts);
    }
    PyMem_Free(map.slots);
    Py_DECREF(keys);
    return lasts;
}

static PyObject *last_alike(PyObject *Py_UNUSED(module), PyObject *keys) { return find_lasts(keys, false); }

static PyObject *last_identical(PyObject *Py_UNUSED(module), PyObject *objects) {
    return find_lasts(objects, true);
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
    {"addresses", addresses, METH_O,
     "addresses(tensors, /)\n--\n\nWhere each array or torch tensor starts, or 0 if it has no memory."},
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
