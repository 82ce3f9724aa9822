#include "python/module.h"

int npar_add_engine(PyObject *module) {
    (void)module;
    return 0;
}
