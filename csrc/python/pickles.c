/* Pickles as Python's values, and `.metadata` as tables. What is wrong with a file returns as a text, since
 * only Python knows the file's name. */
#include "python/arrays.h"

#include "core/metadata.h"

enum { NODES_PER_POLL = 1 << 16 };

static PyObject *decode(const char *text, Py_ssize_t size) {
    return PyUnicode_DecodeUTF8(text, size, "surrogatepass");
}

/* ---- An observer that builds an object for each node ---- */

typedef struct {
    npar_pickle pickle;
    PyObject *find, *call, *record_type; /* borrowed */
    PyObject *objects;                   /* a list, by node */
} mirror;

/* A new reference. */
static PyObject *object_of(const mirror *self, npar_value value) {
    if (value & NPAR_SMALL) return PyLong_FromLong((long)(value ^ NPAR_SMALL));
    return Py_XNewRef(PyList_GetItem(self->objects, value));
}

static PyObject *tuple_of(const mirror *self, const npar_value *items, int64_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++) {
        PyObject *item = object_of(self, items[i]);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

/* Steals `object`, which may be NULL. */
static PyObject *converted(PyObject *(*convert)(PyObject *), PyObject *object) {
    PyObject *result = object ? convert(object) : NULL;
    Py_XDECREF(object);
    return result;
}

static PyObject *call_with(const mirror *self, PyObject *function, npar_value first, npar_value second) {
    PyObject *arguments = tuple_of(self, (npar_value[]){first, second}, 2);
    PyObject *result = arguments ? PyObject_CallObject(function, arguments) : NULL;
    Py_XDECREF(arguments);
    return result;
}

static PyObject *long_of(const char *bytes, Py_ssize_t size) {
    PyObject *from_bytes = PyObject_GetAttrString((PyObject *)&PyLong_Type, "from_bytes");
    PyObject *arguments = from_bytes ? Py_BuildValue("y#s", bytes, size, "little") : NULL;
    PyObject *keywords = arguments ? Py_BuildValue("{sO}", "signed", Py_True) : NULL;
    PyObject *result = keywords ? PyObject_Call(from_bytes, arguments, keywords) : NULL;
    Py_XDECREF(from_bytes);
    Py_XDECREF(arguments);
    Py_XDECREF(keywords);
    return result;
}

static PyObject *float_of(const char *bytes) {
    uint64_t bits = 0;
    double value = 0;
    memcpy(&bits, bytes, sizeof bits);
    bits = __builtin_bswap64(bits);
    memcpy(&value, &bits, sizeof value);
    return PyFloat_FromDouble(value);
}

static PyObject *build(const mirror *self, npar_node node) {
    const char *data = self->pickle.data;
    const npar_value *cells = self->pickle.cells.items;
    switch (node.kind) {
    case NPAR_BOOL:
        return PyBool_FromLong(node.second);
    case NPAR_INTEGER:
        return PyLong_FromLongLong(npar_integer_of(node));
    case NPAR_LONG:
        return long_of(data + node.first, node.second);
    case NPAR_FLOAT:
        return float_of(data + node.first);
    case NPAR_TEXT:
        return decode(data + node.first, node.second);
    case NPAR_BYTES:
        return PyBytes_FromStringAndSize(data + node.first, node.second);
    case NPAR_LATIN1:
        return converted(PyUnicode_AsLatin1String, decode(data + node.first, node.second));
    case NPAR_TUPLE:
        return tuple_of(self, cells + node.first, node.second);
    case NPAR_FROZENSET:
        return converted(PyFrozenSet_New, tuple_of(self, cells + node.first, node.second));
    case NPAR_SET:
        return PySet_New(NULL);
    case NPAR_LIST:
        return PyList_New(0);
    case NPAR_DICT:
        return PyDict_New();
    case NPAR_GLOBAL:
        return call_with(self, self->find, node.first, node.second);
    default:
        Py_RETURN_NONE;
    }
}

/* Steals the next node's object, which may be NULL. */
static bool keep(mirror *self, PyObject *object) {
    bool kept = object && PyList_Append(self->objects, object) == 0;
    Py_XDECREF(object);
    return kept && (self->pickle.nodes.count % NODES_PER_POLL || PyErr_CheckSignals() == 0);
}

static bool made(void *context, npar_value value) {
    mirror *self = context;
    return keep(self, build(self, npar_node_of(&self->pickle, value)));
}

static bool called(void *context, npar_value *value, npar_value arguments) {
    mirror *self = context;
    npar_node *node = (npar_node *)self->pickle.nodes.items + *value,
              given = npar_node_of(&self->pickle, arguments);
    PyObject *result = call_with(self, self->call, node->first, arguments);
    if (!result) return false;
    if (given.second && result == PyTuple_GetItem(PyList_GetItem(self->objects, arguments), 0))
        *value = npar_item_of(&self->pickle, given, 0);
    else if (!PyObject_TypeCheck(result, (PyTypeObject *)self->record_type))
        node->kind = NPAR_OPAQUE;
    return keep(self, result);
}

/* A new reference to a record's list of items, which it is given if it has none. */
static PyObject *items_of(PyObject *record) {
    PyObject *items = PyObject_GetAttrString(record, "items");
    if (items != Py_None) return items;
    Py_DECREF(items);
    items = PyList_New(0);
    if (items && PyObject_SetAttrString(record, "items", items) < 0) Py_CLEAR(items);
    return items;
}

static bool add_one(const mirror *self, PyObject *container, const npar_value *item, bool pairs) {
    bool is_dict = PyDict_CheckExact(container);
    PyObject *first = pairs && !is_dict ? tuple_of(self, item, 2) : object_of(self, item[0]);
    PyObject *second = first && is_dict ? object_of(self, item[1]) : NULL;
    int status = -1;
    if (second)
        status = PyDict_SetItem(container, first, second);
    else if (first && !is_dict)
        status = PyList_CheckExact(container) ? PyList_Append(container, first) : PySet_Add(container, first);
    Py_XDECREF(first);
    Py_XDECREF(second);
    return status == 0;
}

static bool added(void *context, npar_value target, const npar_value *items, int64_t count, bool pairs) {
    mirror *self = context;
    PyObject *container = object_of(self, target);
    if (npar_node_of(&self->pickle, target).kind == NPAR_RECORD) container = converted(items_of, container);
    bool ok = container;
    for (int64_t i = 0; ok && i < count; i += 1 + pairs) ok = add_one(self, container, items + i, pairs);
    Py_XDECREF(container);
    return ok;
}

static bool stated(void *context, npar_value record, npar_value state) {
    mirror *self = context;
    PyObject *object = object_of(self, state);
    bool ok = object && PyObject_SetAttrString(PyList_GetItem(self->objects, record), "state", object) == 0;
    Py_XDECREF(object);
    return ok;
}

/* What a builder raises when its arguments are not as it takes them to be. */
static bool is_about_arguments(void) {
    return PyErr_ExceptionMatches(PyExc_LookupError) || PyErr_ExceptionMatches(PyExc_TypeError) ||
           PyErr_ExceptionMatches(PyExc_ValueError);
}

static PyObject *load_pickle(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *data = NULL, *result = NULL;
    mirror self;
    if (!PyArg_ParseTuple(args, "SOOO!", &data, &self.find, &self.call, &PyType_Type, &self.record_type))
        return NULL;
    self.objects = PyList_New(0);
    if (!self.objects) return NULL;
    npar_pickle *pickle = &self.pickle;
    npar_pickle_run(pickle, PyBytes_AsString(data), PyBytes_Size(data),
                    &(npar_observer){&self, made, called, added, stated});
    npar_pickle_free(pickle);
    if (pickle->verdict == NPAR_ABANDONED && is_about_arguments()) {
        PyErr_Clear();
        pickle->verdict = NPAR_SOUND;
        npar_pickle_damaged(pickle);
    }
    if (pickle->verdict == NPAR_SOUND)
        result = Py_BuildValue("sNL", "", object_of(&self, pickle->root), (long long)pickle->at);
    if (pickle->verdict == NPAR_MALFORMED) result = Py_BuildValue("sOi", pickle->problem, Py_None, 0);
    Py_DECREF(self.objects);
    return pickle->verdict == NPAR_EXHAUSTED ? PyErr_NoMemory() : result;
}

/* ---- Tables ---- */

static PyObject *bytes_of(npar_list list, size_t item_size) {
    return PyBytes_FromStringAndSize(list.items, (Py_ssize_t)((size_t)list.count * item_size));
}

static PyObject *texts_of(const npar_metadata *metadata, const char *data) {
    PyObject *list = PyList_New(metadata->texts.count);
    for (Py_ssize_t i = 0; list && i < metadata->texts.count; i++) {
        const npar_text *text = (const npar_text *)metadata->texts.items + i;
        PyObject *item =
            Py_BuildValue("NNLNN", decode(data + text->start, text->size), bytes_of(text->tensor, 1),
                          (long long)text->chunks, bytes_of(text->places, 1), bytes_of(text->path, 1));
        if (!item || PyList_SetItem(list, i, item) < 0) Py_CLEAR(list);
    }
    return list;
}

static PyObject *read_metadata(PyObject *Py_UNUSED(module), PyObject *object) {
    char *data = NULL;
    Py_ssize_t size = 0;
    if (PyBytes_AsStringAndSize(object, &data, &size) < 0) return NULL;
    npar_pickle pickle;
    npar_metadata metadata = {.last_file = -1, .culprit = -1};
    PyThreadState *saved = PyEval_SaveThread();
    npar_pickle_run(&pickle, data, size, NULL);
    bool is_pickle = pickle.verdict == NPAR_SOUND;
    if (is_pickle) npar_metadata_read(&metadata, &pickle);
    npar_pickle_free(&pickle);
    PyEval_RestoreThread(saved);
    PyObject *texts = pickle.verdict == NPAR_EXHAUSTED ? PyErr_NoMemory() : texts_of(&metadata, data),
             *result = NULL;
    if (texts)
        result = Py_BuildValue("(sOL)NNL", pickle.problem, is_pickle ? Py_True : Py_False,
                               (long long)metadata.culprit, texts, bytes_of(metadata.keys, sizeof(int64_t)),
                               (long long)metadata.last_file);
    npar_metadata_free(&metadata);
    return result;
}

static PyObject *row_of(const char **at, const char *end) {
    int64_t row[NPAR_LONGEST_ROW];
    int length = npar_read_row(at, end, row);
    if (length < 0) return PyErr_Format(PyExc_ValueError, "a table does not end with a row");
    return npar_tuple_of(row, length);
}

static PyObject *read_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *table = NULL;
    Py_ssize_t most = PY_SSIZE_T_MAX;
    if (!PyArg_ParseTuple(args, "S|n", &table, &most)) return NULL;
    const char *at = PyBytes_AsString(table), *end = at + PyBytes_Size(table);
    PyObject *rows = PyList_New(0);
    for (; rows && at < end && most > 0; most--) {
        PyObject *row = row_of(&at, end);
        if (!row || PyList_Append(rows, row) < 0) Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    return rows;
}

static PyMethodDef methods[] = {
    {"load_pickle", load_pickle, METH_VARARGS,
     "load_pickle($module, data, find, call, record_type, /)\n--\n\nThe problem if there is one, the value, "
     "and the pickle's length."},
    {"read_metadata", read_metadata, METH_O,
     "read_metadata($module, data, /)\n--\n\nThe problem with whether it is a pickle and the tensor at "
     "fault; the texts with their tables; the keys; the last file."},
    {"read_rows", read_rows, METH_VARARGS,
     "read_rows($module, table, most=sys.maxsize, /)\n--\n\nThe first rows of a table."},
    {NULL, NULL, 0, NULL},
};

int npar_add_pickles(PyObject *module) { return PyModule_AddFunctions(module, methods); }
