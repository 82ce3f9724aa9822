/* Plans and runs jobs. Tables arrive as bytes, and what goes wrong in the core returns as a tuple of code,
 * index and errno, since only Python knows the names to put in a message. */
#include "python/module.h"

#include "core/run.h"

#define CAPSULE "neuronpar._core.Plan"
#define WRITABLE 0x200 /* PyBUF_WRITE and PyBUF_READ join the limited API only in 3.11 */
#define READABLE 0x100

typedef struct {
    PyObject *tables; /* owns the bytes that the job points into */
    npar_job job;
    npar_plan plan;
} planned;

static const void *table(PyObject *tables, Py_ssize_t index, size_t row_size, int64_t *count) {
    char *data;
    Py_ssize_t size;
    PyObject *item = PyErr_Occurred() ? NULL : PyTuple_GetItem(tables, index);
    if (!item || PyBytes_AsStringAndSize(item, &data, &size) < 0) return NULL;
    if ((size_t)size % row_size || (uintptr_t)data % sizeof(int64_t))
        PyErr_Format(PyExc_ValueError, "table %zd is not made of aligned rows of %zu bytes", index, row_size);
    *count = (int64_t)((size_t)size / row_size);
    return data;
}

static bool parse_job(PyObject *args, npar_job *job, PyObject **tables) {
    int kind;
    long long tile, large_tile, open_files;
    if (!PyArg_ParseTuple(args, "i(LLL)O!", &kind, &tile, &large_tile, &open_files, &PyTuple_Type, tables))
        return false;
    job->kind = (npar_job_kind)kind;
    job->sizes = (npar_sizes){tile, large_tile, open_files};
    Py_ssize_t index = 0;
#define TAKE(name) job->name.at = table(*tables, index++, sizeof *job->name.at, &job->name.count)
    TAKE(stores);
    TAKE(checksums);
    TAKE(tensors);
    TAKE(stored);
    TAKE(factors);
    TAKE(sources);
    TAKE(targets);
    TAKE(files);
    TAKE(slots);
    TAKE(patches);
    return !PyErr_Occurred();
}

static PyObject *result_tuple(npar_result result) {
    return Py_BuildValue("iLi", (int)result.code, (long long)result.index, result.error);
}

static void free_plan(PyObject *capsule) {
    planned *p = PyCapsule_GetPointer(capsule, CAPSULE);
    npar_plan_free(&p->plan);
    Py_XDECREF(p->tables);
    PyMem_Free(p);
}

static PyObject *make_plan(PyObject *module, PyObject *args) {
    (void)module;
    planned *p = PyMem_Calloc(1, sizeof *p);
    if (!p) return PyErr_NoMemory();
    PyObject *tables,
        *capsule = parse_job(args, &p->job, &tables) ? PyCapsule_New(p, CAPSULE, free_plan) : NULL;
    if (!capsule) {
        PyMem_Free(p);
        return NULL;
    }
    p->tables = Py_NewRef(tables);
    PyThreadState *state = PyEval_SaveThread();
    npar_result result = npar_plan_make(&p->plan, &p->job);
    PyEval_RestoreThread(state);
    PyObject *answer =
        Py_BuildValue("NOL", result_tuple(result), result.code ? Py_None : capsule, (long long)p->plan.bytes);
    Py_DECREF(capsule);
    return answer;
}

static PyObject *coverage(PyObject *module, PyObject *args) {
    (void)module;
    npar_job job;
    PyObject *tables;
    if (!parse_job(args, &job, &tables)) return NULL;
    int64_t *elements = PyMem_Calloc((size_t)job.tensors.count + 1, sizeof *elements);
    if (!elements) return PyErr_NoMemory();
    npar_result result = npar_plan_coverage(&job, elements);
    PyObject *answer = Py_BuildValue("Ny#", result_tuple(result), (char *)elements,
                                     (Py_ssize_t)(job.tensors.count * (int64_t)sizeof *elements));
    PyMem_Free(elements);
    return answer;
}

/* The Python object whose methods are the host's callbacks, and the first exception that one raised. Both
 * are touched only with the GIL held. */
typedef struct {
    PyObject *object, *type, *value, *traceback;
} host;

static bool succeeded(host *h, PyObject *result) {
    if (result)
        Py_DECREF(result);
    else if (h->type)
        PyErr_Clear();
    else
        PyErr_Fetch(&h->type, &h->value, &h->traceback);
    return result != NULL;
}

/* Calls a method with (index, number, view). The view is released afterwards: its memory is the engine's. */
static bool lend(host *h, const char *method, int64_t index, int64_t number, char *data, int64_t size,
                 int access) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *view = PyMemoryView_FromMemory(data, (Py_ssize_t)size, access);
    bool ok = succeeded(
        h, view ? PyObject_CallMethod(h->object, method, "LLO", (long long)index, (long long)number, view)
                : NULL);
    if (view) {
        ok &= succeeded(h, PyObject_CallMethod(view, "release", NULL));
        Py_DECREF(view);
    }
    PyGILState_Release(state);
    return ok;
}

static bool host_read(void *context, int64_t store, int64_t offset, char *data, int64_t size) {
    return lend(context, "read", store, offset, data, size, WRITABLE);
}

static bool host_write(void *context, int64_t file, const char *data, int64_t size, bool last) {
    return lend(context, "write", file, last, (char *)data, size, READABLE);
}

static bool host_poll(void *context, int64_t done, const int64_t *finished, int64_t count) {
    host *h = context;
    PyGILState_STATE state = PyGILState_Ensure();
    /* A signal's exception is taken first, so that it does not cut short the report of finished files. */
    bool ok = PyErr_CheckSignals() == 0 || succeeded(h, NULL);
    ok &= succeeded(h, PyObject_CallMethod(h->object, "poll", "Ly#", (long long)done, (const char *)finished,
                                           (Py_ssize_t)(count * (int64_t)sizeof *finished)));
    PyGILState_Release(state);
    return ok;
}

static bool parse_places(const npar_job *job, PyObject *tuple, char **places) {
    for (Py_ssize_t i = 0; i < job->stores.count; i++) {
        PyObject *item = PyTuple_GetItem(tuple, i);
        if (!item) return false;
        int64_t kind = job->stores.at[i].kind;
        if (kind == NPAR_IN_MEMORY) places[i] = PyLong_AsVoidPtr(item);
        if (kind == NPAR_IN_FILE) PyBytes_AsStringAndSize(item, &places[i], NULL);
        if (PyErr_Occurred()) return false;
    }
    return true;
}

static bool parse_destinations(const npar_job *job, PyObject *paths, PyObject *frames,
                               npar_destination *out) {
    for (Py_ssize_t i = 0; i < job->files.count; i++) {
        PyObject *path = PyTuple_GetItem(paths, i), *frame = path ? PyTuple_GetItem(frames, i) : NULL;
        char *name = NULL, *data;
        Py_ssize_t size;
        if (!frame || (path != Py_None && PyBytes_AsStringAndSize(path, &name, NULL) < 0) ||
            PyBytes_AsStringAndSize(frame, &data, &size) < 0)
            return false;
        if (size != job->files.at[i].frame_size) {
            PyErr_Format(PyExc_ValueError, "frame %zd is not the size that was planned", i);
            return false;
        }
        out[i] = (npar_destination){name, data};
    }
    return true;
}

/* The memory of a bytearray that the caller has zeroed and leaves at its size, or null. */
static void *results(PyObject *array, int64_t count, size_t item_size) {
    if (PyByteArray_Check(array) && PyByteArray_Size(array) == count * (int64_t)item_size)
        return PyByteArray_AsString(array);
    PyErr_SetString(PyExc_ValueError, "a buffer for results is not the size that was planned");
    return NULL;
}

static PyObject *run_plan(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule, *addresses, *paths, *frames, *found, *summed, *touched, *measured, *allowed,
        *answer = NULL;
    host h = {0};
    long long threads, window, open_reads;
    int flush, uncached;
    if (!PyArg_ParseTuple(args, "OO!O!O!O(LLL)ppYYYOO", &capsule, &PyTuple_Type, &addresses, &PyTuple_Type,
                          &paths, &PyTuple_Type, &frames, &h.object, &threads, &window, &open_reads, &flush,
                          &uncached, &found, &summed, &touched, &measured, &allowed))
        return NULL;
    const planned *p = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!p) return NULL;
    const npar_job *job = &p->job;
    npar_finding *findings = results(found, job->tensors.count, sizeof *findings);
    bool *checked = results(summed, job->checksums.count, sizeof *checked);
    bool *opened = results(touched, job->stores.count, sizeof *opened);
    npar_measures *measures =
        measured == Py_None ? NULL : results(measured, job->tensors.count, sizeof *measures);
    npar_tolerance tolerance;
    if (PyErr_Occurred() ||
        (allowed != Py_None && !PyArg_ParseTuple(allowed, "dd", &tolerance.rtol, &tolerance.atol)))
        return NULL;
    char **places = PyMem_Calloc((size_t)job->stores.count + 1, sizeof *places);
    npar_destination *destinations = PyMem_Calloc((size_t)job->files.count + 1, sizeof *destinations);
    if (!places || !destinations) {
        PyErr_NoMemory();
    } else if (parse_places(job, addresses, places) && parse_destinations(job, paths, frames, destinations)) {
        npar_run run = {.places = places,
                        .destinations = destinations,
                        .host = {&h, host_read, host_write, host_poll},
                        .threads = threads,
                        .window = window,
                        .open_reads = open_reads,
                        .flush = flush,
                        .uncached = uncached,
                        .findings = findings,
                        .measures = measures,
                        .tolerance = allowed == Py_None ? NULL : &tolerance,
                        .checked = checked,
                        .opened = opened};
        PyThreadState *state = PyEval_SaveThread();
        npar_result result = npar_plan_run(&p->plan, &run);
        PyEval_RestoreThread(state);
        if (h.type)
            PyErr_Restore(h.type, h.value, h.traceback);
        else
            answer = Py_BuildValue("NLL", result_tuple(result), (long long)run.bytes_read,
                                   (long long)run.bytes_written);
    }
    PyMem_Free((void *)places);
    PyMem_Free(destinations);
    return answer;
}

static PyMethodDef methods[] = {
    {"make_plan", make_plan, METH_VARARGS, "Returns the result, the plan, and the bytes that it moves."},
    {"coverage", coverage, METH_VARARGS,
     "Returns the result and, per tensor, how many elements the sources hold."},
    {"run_plan", run_plan, METH_VARARGS, "Returns the result, and the bytes read and written."},
    {NULL, NULL, 0, NULL},
};

int npar_add_engine(PyObject *module) { return PyModule_AddFunctions(module, methods); }
