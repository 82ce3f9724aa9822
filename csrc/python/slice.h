#ifndef NPAR_SLICE_H
#define NPAR_SLICE_H

#include "python/module.h"

/* Adds the type HashableSlice. Returns 0, or -1 with an exception set. */
int npar_add_slice(PyObject *module);

#endif
