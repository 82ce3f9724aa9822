/* What the files that bind the array kernels share. */
#ifndef NPAR_ARRAYS_H
#define NPAR_ARRAYS_H

#include "python/module.h"

int npar_add_settings(PyObject *module);

#endif
