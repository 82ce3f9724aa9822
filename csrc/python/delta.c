/* Finding and applying deltas, on arrays of bytes. */
#include "python/arrays.h"

#include "core/delta.h"
#include "core/threads.h"

enum { MOST_ARRAYS = 3 };

/* Reads arrays that must not share memory. Bit i of `written` says that the i-th is written to. */
static int read_arrays(npar_tensor *arrays, PyObject *const *objects, int count, unsigned written) {
    for (int i = 0; i < count; i++) {
        const npar_view *view = &arrays[i].view;
        if (npar_read_tensor(&arrays[i], objects[i]) < 0) return -1;
        if (view->rank != 1 || view->dtype != NPAR_RAW8 || (view->strides[0] != 1 && view->shape[0] > 1)) {
            PyErr_SetString(PyExc_ValueError, "deltas work on contiguous arrays of bytes with one axis");
            return -1;
        }
        if (written >> i & 1 && npar_check_destination(&arrays[i], view->shape, 1) < 0) return -1;
        for (int other = 0; other < i; other++)
            if (npar_check_transfer(&arrays[i], &arrays[other]) < 0) return -1;
    }
    return 0;
}

static int read_message(npar_message *message, const npar_tensor *array, int word) {
    *message = (npar_message){array->view.data, array->view.shape[0], word};
    if ((word == 1 || word == 2 || word == 4) && message->bytes % word == 0) return 0;
    PyErr_Format(PyExc_ValueError, "cannot cut %lld bytes into words of %d", (long long)message->bytes, word);
    return -1;
}

static int thread_count(int asked) { return asked > 0 ? asked : npar_thread_count(); }

static PyObject *delta_room(PyObject *Py_UNUSED(module), PyObject *object) {
    long long bytes = PyLong_AsLongLong(object);
    if (bytes >= 0 && bytes <= INT64_MAX / 2) return PyLong_FromLongLong(npar_delta_room(bytes));
    return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "no message has %lld bytes", bytes);
}

static PyObject *find_delta(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *objects[MOST_ARRAYS];
    npar_tensor arrays[MOST_ARRAYS];
    npar_message message;
    int word = 0, update = 0, threads = 0;
    if (!PyArg_ParseTuple(args, "OOOipi", &objects[0], &objects[1], &objects[2], &word, &update, &threads) ||
        read_arrays(arrays, objects, 3, update ? 5 : 1) < 0 || read_message(&message, &arrays[1], word) < 0)
        return NULL;
    const npar_view *out = &arrays[0].view, *kept = &arrays[2].view;
    if (kept->shape[0] != message.bytes || out->shape[0] < npar_delta_room(message.bytes))
        return PyErr_Format(PyExc_ValueError,
                            "a message of %lld bytes needs as many kept, and room for its delta",
                            (long long)message.bytes);
    PyThreadState *saved = PyEval_SaveThread();
    int64_t length = npar_delta_find(out->data, message, kept->data, update, thread_count(threads));
    PyEval_RestoreThread(saved);
    return PyLong_FromLongLong(length);
}

static PyObject *apply_delta(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *objects[MOST_ARRAYS];
    npar_tensor arrays[MOST_ARRAYS];
    npar_message message;
    int word = 0, threads = 0;
    if (!PyArg_ParseTuple(args, "OOii", &objects[0], &objects[1], &word, &threads) ||
        read_arrays(arrays, objects, 2, 1) < 0 || read_message(&message, &arrays[0], word) < 0)
        return NULL;
    const npar_view *delta = &arrays[1].view;
    bool exact = false;
    PyThreadState *saved = PyEval_SaveThread();
    int64_t length = npar_delta_apply(message, delta->data, delta->shape[0], thread_count(threads), &exact);
    PyEval_RestoreThread(saved);
    return Py_BuildValue("LN", (long long)length, PyBool_FromLong(exact));
}

static PyMethodDef methods[] = {
    {"delta_room", delta_room, METH_O,
     "delta_room($module, size, /)\n--\n\nThe most bytes that a message's delta can have."},
    {"find_delta", find_delta, METH_VARARGS,
     "find_delta($module, out, message, kept, word, update, threads, /)\n--\n\nSee neuronpar.live.delta."},
    {"apply_delta", apply_delta, METH_VARARGS,
     "apply_delta($module, message, delta, word, threads, /)\n--\n\nSee neuronpar.live.delta."},
    {NULL, NULL, 0, NULL},
};

int npar_add_deltas(PyObject *module) { return PyModule_AddFunctions(module, methods); }
