/* The thread count and the instruction set. */
#include "python/arrays.h"

#include <stdlib.h>
#include <string.h>

#include "core/cpu.h"
#include "core/threads.h"

static PyObject *get_num_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(npar_thread_count());
}

static PyObject *set_num_threads(PyObject *Py_UNUSED(module), PyObject *arg) {
    Py_ssize_t count = 0;
    if (arg != Py_None) {
        count = PyNumber_AsSsize_t(arg, NULL);
        if (count == -1 && PyErr_Occurred()) return NULL;
        if (count < 1)
            return PyErr_Format(PyExc_ValueError,
                                "the thread count must be at least 1, or None for the default; got %R", arg);
    }
    npar_set_thread_count(count < NPAR_MAX_THREADS ? (int)count : NPAR_MAX_THREADS);
    Py_RETURN_NONE;
}

static PyObject *set_cpu_quota(PyObject *Py_UNUSED(module), PyObject *args) {
    int count = 0;
    if (!PyArg_ParseTuple(args, "i", &count)) return NULL;
    npar_set_cpu_quota(count);
    Py_RETURN_NONE;
}

static PyObject *isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyList_New(0);
    for (int level = 0; names && level < NPAR_CPU_COUNT; level++) {
        if (!npar_cpu_available(level)) continue;
        PyObject *name = PyUnicode_FromString(npar_cpu_name(level));
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *refuse_isa(PyObject *error, const char *setting, const char *name) {
    PyObject *names = isas(NULL, NULL);
    if (names)
        PyErr_Format(error, "%s is '%s', which this CPU does not offer; use one of %R", setting, name, names);
    Py_XDECREF(names);
    return NULL;
}

static PyObject *get_isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyUnicode_FromString(npar_cpu_name(npar_cpu_level()));
}

static PyObject *set_isa(PyObject *Py_UNUSED(module), PyObject *arg) {
    const char *name = PyUnicode_AsUTF8AndSize(arg, NULL);
    if (!name) return NULL;
    for (int level = 0; level < NPAR_CPU_COUNT; level++)
        if (strcmp(name, npar_cpu_name(level)) == 0 && npar_cpu_use(level)) Py_RETURN_NONE;
    return refuse_isa(PyExc_ValueError, "the instruction set", name);
}

static PyMethodDef methods[] = {
    {"get_num_threads", get_num_threads, METH_NOARGS,
     "get_num_threads($module, /)\n--\n\nReturns the most threads that a call will use.\n\n"
     ">>> npar.get_num_threads() >= 1\nTrue"},
    {"set_num_threads", set_num_threads, METH_O,
     "set_num_threads($module, count, /)\n--\n\n"
     "Sets the most threads that a call will use. None restores the default: the CPUs that\n"
     "the process may run on, or OMP_NUM_THREADS or a container's quota if that is less.\n\n"
     ">>> npar.set_num_threads(1)\n>>> npar.get_num_threads()\n1\n>>> npar.set_num_threads(None)"},
    {"set_cpu_quota", set_cpu_quota, METH_VARARGS,
     "set_cpu_quota($module, count, /)\n--\n\nBounds the default thread count, unless it is zero."},
    {"isas", isas, METH_NOARGS, "isas($module, /)\n--\n\nThe instruction sets that this CPU offers."},
    {"get_isa", get_isa, METH_NOARGS, "get_isa($module, /)\n--\n\nThe instruction set in use."},
    {"set_isa", set_isa, METH_O, "set_isa($module, name, /)\n--\n\nSwitches to one of isas()."},
    {NULL, NULL, 0, NULL},
};

int npar_add_settings(PyObject *module) {
    if (!npar_cpu_request_is_valid()) {
        const char *request = getenv(NPAR_ISA_VARIABLE);
        refuse_isa(PyExc_ImportError, NPAR_ISA_VARIABLE, request ? request : "");
        return -1;
    }
    return PyModule_AddFunctions(module, methods);
}
