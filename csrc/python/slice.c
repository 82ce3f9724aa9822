/* HashableSlice: a mutable slice that can key a dict. */
#include "python/slice.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <structmember.h>

enum { START, STOP, STEP, PARTS };
static char *part_names[] = {"start", "stop", "step", NULL};

typedef struct {
    PyObject ob_base;
    PyObject *parts[PARTS]; /* never NULL */
    Py_hash_t hash;         /* -1 unless every part is None or an int, whose hashes cannot change */
    PyObject *dict, *weak_references;
} Slice;

static void set_part(Slice *slice, int part, PyObject *value) {
    PyObject *old = slice->parts[part];
    slice->parts[part] = Py_NewRef(value);
    slice->hash = -1;
    Py_XDECREF(old);
}

static PyObject *slice_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs)) {
    PyObject *self = PyType_GenericAlloc(type, 0);
    for (int part = 0; self && part < PARTS; part++) set_part((Slice *)self, part, Py_None);
    return self;
}

static int slice_init(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *given[PARTS] = {Py_None, Py_None, Py_None};
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|OOO:HashableSlice", part_names, &given[START],
                                     &given[STOP], &given[STEP]))
        return -1;
    for (int part = 0; part < PARTS; part++) set_part((Slice *)self, part, given[part]);
    return 0;
}

static int slice_traverse(PyObject *self, visitproc visit, void *arg) {
    Slice *slice = (Slice *)self;
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(slice->dict);
    for (int part = 0; part < PARTS; part++) Py_VISIT(slice->parts[part]);
    return 0;
}

static int slice_clear(PyObject *self) {
    Py_CLEAR(((Slice *)self)->dict);
    for (int part = 0; part < PARTS; part++) set_part((Slice *)self, part, Py_None);
    return 0;
}

static void slice_dealloc(PyObject *self) {
    Slice *slice = (Slice *)self;
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    if (slice->weak_references) PyObject_ClearWeakRefs(self);
    Py_CLEAR(slice->dict);
    for (int part = 0; part < PARTS; part++) Py_CLEAR(slice->parts[part]);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

/* The limited API of 3.10 cannot reach module state from a subclass, so the type is known by a slot. */
static bool is_slice(PyObject *object) {
    for (PyTypeObject *type = Py_TYPE(object); type; type = PyType_GetSlot(type, Py_tp_base))
        if (PyType_GetSlot(type, Py_tp_dealloc) == (void *)slice_dealloc) return true;
    return false;
}

/* None gets a constant, because its own hash is its address. So does a part that has no hash. */
static Py_hash_t hash_part(PyObject *value) {
    if (value == Py_None) return 0x2f6b4d1d;
    if (Py_EnterRecursiveCall(" while hashing a HashableSlice")) return -1;
    Py_INCREF(value);
    Py_hash_t hash = PyObject_Hash(value);
    Py_DECREF(value);
    Py_LeaveRecursiveCall();
    if (hash != -1 || !PyErr_ExceptionMatches(PyExc_TypeError)) return hash;
    PyErr_Clear();
    return 0;
}

static Py_hash_t slice_hash(PyObject *self) {
    Slice *slice = (Slice *)self;
    if (slice->hash != -1) return slice->hash;
    uint64_t mixed = 1;
    bool lasting = true;
    for (int part = 0; part < PARTS; part++) {
        lasting &= slice->parts[part] == Py_None || PyLong_CheckExact(slice->parts[part]);
        Py_hash_t hash = hash_part(slice->parts[part]);
        if (hash == -1) return -1;
        mixed = (mixed + (uint64_t)hash) * UINT64_C(0x9e3779b97f4a7c15);
        mixed ^= mixed >> 32;
    }
    Py_hash_t hash = (Py_hash_t)(mixed & PY_SSIZE_T_MAX);
    if (lasting) slice->hash = hash;
    return hash;
}

/* Orders two parts that differ. An open stop lies after every number, and any other None before. */
static PyObject *order_parts(PyObject *left, PyObject *right, int part, int op) {
    if (left != Py_None && right != Py_None) return PyObject_RichCompare(left, right, op);
    bool less = (left == Py_None) != (part == STOP);
    return PyBool_FromLong(less == (op == Py_LT || op == Py_LE));
}

static PyObject *slice_compare(PyObject *self, PyObject *other, int op) {
    if (op == Py_NE) { /* through ==, which a subclass may have replaced */
        int equal = PyObject_RichCompareBool(self, other, Py_EQ);
        return equal < 0 ? NULL : PyBool_FromLong(!equal);
    }
    if (Py_TYPE(other) != Py_TYPE(self) && !is_slice(other))
        return Py_NewRef(op == Py_EQ ? Py_False : Py_NotImplemented);
    for (int part = 0; part < PARTS; part++) {
        PyObject *left = ((Slice *)self)->parts[part], *right = ((Slice *)other)->parts[part];
        if (left == right) continue;
        /* A part's own __eq__ could assign to either slice. */
        Py_INCREF(left);
        Py_INCREF(right);
        int equal = PyObject_RichCompareBool(left, right, Py_EQ);
        PyObject *result = NULL;
        if (equal == 0) result = op == Py_EQ ? Py_NewRef(Py_False) : order_parts(left, right, part, op);
        Py_DECREF(left);
        Py_DECREF(right);
        if (equal != 1) return result;
    }
    return Py_NewRef(op == Py_EQ || op == Py_LE || op == Py_GE ? Py_True : Py_False);
}

static PyObject *slice_repr(PyObject *self) {
    PyObject **parts = ((Slice *)self)->parts;
    PyObject *values = PyTuple_Pack(PARTS, parts[START], parts[STOP], parts[STEP]);
    PyObject *name = values ? PyObject_GetAttrString((PyObject *)Py_TYPE(self), "__name__") : NULL;
    PyObject *text = name ? PyUnicode_FromFormat("%S%R", name, values) : NULL;
    Py_XDECREF(values);
    Py_XDECREF(name);
    return text;
}

static PyObject *slice_to_slice(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    PyObject **parts = ((Slice *)self)->parts;
    return PySlice_New(parts[START], parts[STOP], parts[STEP]);
}

/* Adds the attributes that a subclass keeps in __slots__. */
static int add_slots(PyObject *state, PyObject *self) {
    PyObject *copyreg = PyImport_ImportModule("copyreg");
    PyObject *names = copyreg ? PyObject_CallMethod(copyreg, "_slotnames", "O", Py_TYPE(self)) : NULL;
    Py_ssize_t count = names ? PyList_Size(names) : -1;
    int status = count < 0 ? -1 : 0;
    for (Py_ssize_t i = 0; i < count && status == 0; i++) {
        PyObject *name = PyList_GetItem(names, i); /* borrowed */
        if (name && !PyObject_HasAttr(self, name)) continue;
        PyObject *value = name ? PyObject_GetAttr(self, name) : NULL;
        status = value ? PyDict_SetItem(state, name, value) : -1;
        Py_XDECREF(value);
    }
    Py_XDECREF(copyreg);
    Py_XDECREF(names);
    return status;
}

/* The state is one dict of attributes, which is also what optimum's class pickles. */
static PyObject *slice_getstate(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    Slice *slice = (Slice *)self;
    PyObject *state = slice->dict ? PyDict_Copy(slice->dict) : PyDict_New();
    int status = state ? add_slots(state, self) : -1;
    for (int part = 0; part < PARTS && status == 0; part++)
        status = PyDict_SetItemString(state, part_names[part], slice->parts[part]);
    if (status < 0) Py_CLEAR(state);
    return state;
}

static PyObject *slice_setstate(PyObject *self, PyObject *state) {
    if (!PyDict_Check(state))
        return PyErr_Format(PyExc_TypeError, "a HashableSlice's state is a dict, not %R", Py_TYPE(state));
    PyObject *own = PyDict_Copy(state), *name, *value;
    int status = own ? 0 : -1;
    for (Py_ssize_t at = 0; status == 0 && PyDict_Next(own, &at, &name, &value);)
        status = PyObject_GenericSetAttr(self, name, value);
    Py_XDECREF(own);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

/* Protocol 2's recipe calls no __init__, which suits subclasses, and every protocol can write it. */
static PyObject *slice_reduce_ex(PyObject *self, PyObject *Py_UNUSED(protocol)) {
    return PyObject_CallMethod((PyObject *)&PyBaseObject_Type, "__reduce_ex__", "Oi", self, 2);
}

static PyObject *get_attribute(PyObject *self, void *name) {
    return Py_NewRef(((Slice *)self)->parts[(char **)name - part_names]);
}

static int set_attribute(PyObject *self, PyObject *value, void *name) {
    if (!value) {
        PyErr_Format(PyExc_AttributeError, "%s cannot be deleted; assign None instead", *(char **)name);
        return -1;
    }
    set_part((Slice *)self, (int)((char **)name - part_names), value);
    return 0;
}

static PyGetSetDef attributes[] = {
    {"start", get_attribute, set_attribute, NULL, &part_names[START]},
    {"stop", get_attribute, set_attribute, NULL, &part_names[STOP]},
    {"step", get_attribute, set_attribute, NULL, &part_names[STEP]},
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"__dictoffset__", T_PYSSIZET, offsetof(Slice, dict), READONLY, NULL},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Slice, weak_references), READONLY, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"to_slice", slice_to_slice, METH_NOARGS,
     "to_slice($self, /)\n--\n\nThe built-in slice of these values."},
    {"__getstate__", slice_getstate, METH_NOARGS, NULL},
    {"__setstate__", slice_setstate, METH_O, NULL},
    {"__reduce_ex__", slice_reduce_ex, METH_O, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_doc, "HashableSlice(start=None, stop=None, step=None)\n--\n\n"
                "A slice that can key a dict. It compares and sorts by start, then stop, then step."},
    {Py_tp_new, (void *)slice_new},
    {Py_tp_init, (void *)slice_init},
    {Py_tp_traverse, (void *)slice_traverse},
    {Py_tp_clear, (void *)slice_clear},
    {Py_tp_dealloc, (void *)slice_dealloc},
    {Py_tp_hash, (void *)slice_hash},
    {Py_tp_richcompare, (void *)slice_compare},
    {Py_tp_repr, (void *)slice_repr},
    {Py_tp_getset, attributes},
    {Py_tp_members, members},
    {Py_tp_methods, methods},
    {0, NULL},
};

static PyType_Spec spec = {
    .name = "neuronpar.HashableSlice",
    .basicsize = sizeof(Slice),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .slots = slots,
};

int npar_add_slice(PyObject *module) {
    PyObject *type = PyType_FromModuleAndSpec(module, &spec, NULL);
    int status = type ? PyModule_AddObjectRef(module, "HashableSlice", type) : -1;
    Py_XDECREF(type);
    return status;
}
