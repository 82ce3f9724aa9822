#include "python/module.h"

int npar_add_arrays(PyObject *module) {
    (void)module;
    return 0;
}
