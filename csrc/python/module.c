/* neuronpar._core. NumPy's C API is imported by the first call that needs it, not here: converting files
 * uses no arrays, and importing NumPy would be most of the command's start-up time. */
#include "python/module.h"

static int exec_module(PyObject *module) {
    if (npar_add_arrays(module) < 0 || npar_add_engine(module) < 0 || npar_add_keys(module) < 0) return -1;
    return npar_add_containers(module) < 0 ? -1 : npar_add_pickles(module);
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void *)exec_module}, {0, NULL}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "neuronpar._core",
    .m_doc = "The C kernels and the tile engine.",
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__core(void) { return PyModuleDef_Init(&definition); }
