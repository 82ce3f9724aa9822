#include "python/module.h"

int npar_add_keys(PyObject *module) {
    (void)module;
    return 0;
}
