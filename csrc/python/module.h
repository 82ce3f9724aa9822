/* What the binding's files share. Each file adds its own functions and types to the module. */
#ifndef NPAR_MODULE_H
#define NPAR_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* Each returns 0, or -1 with an exception set. */
int npar_add_arrays(PyObject *module);
int npar_add_containers(PyObject *module);
int npar_add_engine(PyObject *module);
int npar_add_keys(PyObject *module);
int npar_add_pickles(PyObject *module);

#endif
