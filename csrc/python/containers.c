/* The directories of torch's archives and the headers of safetensors files. What is wrong with a file returns
 * as a value, since only Python knows the file's name. */
#include "python/arrays.h"

#include "core/archive.h"
#include "core/header.h"

enum { PEEK = 1024 }; /* covers either end of an archive of one tensor */

typedef struct {
    PyObject *read;    /* borrowed */
    PyObject *fetched; /* a list that keeps the bytes alive */
    int64_t start;     /* of the archive that is being read */
} supplier;

/* Stretches that adjoin are asked for as one, as are the end of one archive and the start of the next. */
static const char *fetch(void *context, const npar_stretch *stretches, int64_t count) {
    supplier *self = context;
    PyObject *ranges = PyList_New(0);
    int64_t total = 0;
    for (int64_t i = 0; ranges && i < count;) {
        int64_t offset = stretches[i].offset, size = 0;
        while (i < count && stretches[i].offset == offset + size) size += stretches[i++].size;
        PyObject *range = npar_tuple_of((int64_t[]){self->start + offset, size}, 2);
        if (!range || PyList_Append(ranges, range) < 0) Py_CLEAR(ranges);
        Py_XDECREF(range);
        total += size;
    }
    PyObject *bytes = ranges ? PyObject_CallFunctionObjArgs(self->read, ranges, NULL) : NULL;
    char *data = NULL;
    Py_ssize_t size = 0;
    bool kept = bytes && PyBytes_AsStringAndSize(bytes, &data, &size) == 0 &&
                PyList_Append(self->fetched, bytes) == 0;
    Py_XDECREF(ranges);
    Py_XDECREF(bytes);
    if (kept && size != total) PyErr_SetString(PyExc_ValueError, "read gave other bytes than were asked for");
    return kept && size == total ? data : NULL;
}

static PyObject *storages_of(const npar_archive *archive, int64_t start) {
    PyObject *storages = PyDict_New();
    for (int64_t i = 0; storages && i < archive->storage_count; i++) {
        const npar_zip_member *member = &archive->storages[i];
        PyObject *name = PyBytes_FromStringAndSize(member->name.data, member->name.size);
        PyObject *place =
            name ? npar_tuple_of((int64_t[]){start + member->offset, member->size, member->crc}, 3) : NULL;
        if (!place || PyDict_SetItem(storages, name, place) < 0) Py_CLEAR(storages);
        Py_XDECREF(name);
        Py_XDECREF(place);
    }
    return storages;
}

static PyObject *read_one(supplier *self, int64_t size, npar_bytes head, npar_bytes tail) {
    npar_archive archive;
    npar_archive_read(&archive, &(npar_archive_source){size, head, tail, self, fetch});
    PyObject *result = NULL;
    if (archive.verdict == NPAR_SOUND)
        result = Py_BuildValue("y#N", archive.pickle.data, (Py_ssize_t)archive.pickle.size,
                               storages_of(&archive, self->start));
    if (archive.verdict == NPAR_MALFORMED)
        result =
            Py_BuildValue("y#s", archive.culprit.data, (Py_ssize_t)archive.culprit.size, archive.problem);
    npar_archive_free(&archive);
    return archive.verdict == NPAR_EXHAUSTED ? PyErr_NoMemory() : result;
}

/* The head and the tail of each span. Those of a short one are all of it, and nothing. */
static bool find_ends(npar_stretch *ends, PyObject *spans, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        long long start = 0, size = 0;
        PyObject *span = PyList_GetItem(spans, i), *key = NULL;
        if (!span || !PyArg_ParseTuple(span, "LLO", &start, &size, &key)) return false;
        if (start < 0 || size < 0 || start > NPAR_LARGEST_ARCHIVE || size > NPAR_LARGEST_ARCHIVE) {
            PyErr_SetString(PyExc_ValueError, "no archive has this start and size");
            return false;
        }
        int64_t tail = size > 2 * (int64_t)PEEK ? PEEK : 0;
        ends[2 * i] = (npar_stretch){start, tail ? PEEK : size};
        ends[2 * i + 1] = (npar_stretch){start + size - tail, tail};
    }
    return true;
}

static PyObject *read_archives(PyObject *Py_UNUSED(module), PyObject *args) {
    supplier self = {0};
    PyObject *spans = NULL, *results = NULL;
    if (!PyArg_ParseTuple(args, "OO!", &self.read, &PyList_Type, &spans)) return NULL;
    Py_ssize_t count = PyList_Size(spans);
    npar_stretch *ends = npar_sys_zeroed(2 * count, sizeof *ends);
    if (!ends) return PyErr_NoMemory();
    self.fetched = find_ends(ends, spans, count) ? PyList_New(0) : NULL;
    const char *data = self.fetched ? fetch(&self, ends, 2 * count) : NULL;
    if (data) results = PyList_New(count);
    for (Py_ssize_t i = 0; results && i < count; i++) {
        npar_stretch first = ends[2 * i], last = ends[2 * i + 1];
        npar_bytes head = {data, first.size}, tail = {data + first.size, last.size};
        self.start = first.offset;
        PyObject *result =
            read_one(&self, last.offset + last.size - first.offset, head, last.size ? tail : head);
        if (!result || PyList_SetItem(results, i, result) < 0) Py_CLEAR(results);
        data += first.size + last.size;
    }
    Py_XDECREF(self.fetched);
    free(ends);
    return results;
}

static PyObject *bytes_of(npar_list list) { return PyBytes_FromStringAndSize(list.items, list.count); }

static PyObject *fold_header(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *text = NULL, *result = NULL;
    long long most = 0;
    if (!PyArg_ParseTuple(args, "SL", &text, &most)) return NULL;
    npar_header header;
    npar_header_status status = npar_header_fold(&header, PyBytes_AsString(text), PyBytes_Size(text), most);
    if (status == NPAR_HEADER_FOLDED)
        result = Py_BuildValue("NNN", bytes_of(header.names), bytes_of(header.forms), bytes_of(header.rows));
    npar_header_free(&header);
    if (status == NPAR_HEADER_NO_OBJECT) Py_RETURN_NONE;
    if (status == NPAR_HEADER_TOO_LONG) return PyErr_Format(PyExc_OverflowError, "over %lld entries", most);
    return status == NPAR_HEADER_EXHAUSTED ? PyErr_NoMemory() : result;
}

static PyMethodDef methods[] = {
    {"read_archives", read_archives, METH_VARARGS,
     "read_archives($module, read, spans, /)\n--\n\nFor each span, which is a start, a size and a key: the "
     "pickle and the offset, size and CRC of each storage; or the member at fault and the problem. "
     "`read(ranges)` "
     "gives their bytes, joined."},
    {"fold_header", fold_header, METH_VARARGS,
     "fold_header($module, text, most, /)\n--\n\nThe names, forms and rows of a safetensors header, or None "
     "if "
     "it is no JSON object. More entries than `most` are an OverflowError."},
    {NULL, NULL, 0, NULL},
};

int npar_add_containers(PyObject *module) { return PyModule_AddFunctions(module, methods); }
