#include "python/arrays.h"

int npar_add_arrays(PyObject *module) { return npar_add_settings(module); }
