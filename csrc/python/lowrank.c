/* The binding of the kernel that merges LoRA factors. */
#include "python/arrays.h"

#include "core/lowrank.h"

static bool is_float_matrix(const npar_view *view) { return view->rank == 2 && view->dtype >= NPAR_F64; }

static bool is_factor(const npar_view *view) {
    return view->rank == 2 && view->dtype == NPAR_F32 &&
           (view->shape[1] == 1 || view->strides[1] == sizeof(float)) &&
           ((uintptr_t)view->data | (uintptr_t)view->strides[0]) % sizeof(float) == 0;
}

static PyObject *add_product(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *objects[4] = {NULL};
    npar_tensor dst, src, left, right;
    float scale = 0;
    if (!PyArg_ParseTuple(args, "OOOOf", &objects[0], &objects[1], &objects[2], &objects[3], &scale) ||
        npar_read_tensor(&dst, objects[0]) < 0 || npar_read_tensor(&src, objects[1]) < 0 ||
        npar_read_tensor(&left, objects[2]) < 0 || npar_read_tensor(&right, objects[3]) < 0 ||
        npar_check_destination(&dst, src.view.shape, src.view.rank) < 0 ||
        npar_check_transfer(&dst, &src) < 0)
        return NULL;
    const int64_t *shape = src.view.shape, size = sizeof(float);
    if (!is_float_matrix(&src.view) || !is_factor(&left.view) || !is_factor(&right.view) ||
        left.view.shape[0] != shape[0] || right.view.shape[1] != shape[1] ||
        left.view.shape[1] != right.view.shape[0])
        return PyErr_Format(PyExc_ValueError, "expected a floating-point matrix, and float32 factors of its "
                                              "shape whose rows are dense and aligned");
    if (npar_mark_written(&dst) < 0) return NULL;
    npar_matrix to = npar_matrix_of(&dst.view), from = npar_matrix_of(&src.view);
    npar_product_of product = {(const void *)left.view.data, (const void *)right.view.data,
                               left.view.strides[0] / size,  right.view.strides[0] / size,
                               left.view.shape[1],           scale};
    PyThreadState *saved = PyEval_SaveThread();
    npar_matrix_add_product(&to, &from, shape[0], shape[1], product);
    PyEval_RestoreThread(saved);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"add_product", add_product, METH_VARARGS,
     "add_product($module, dst, src, left, right, scale, /)\n--\n\nWrites src + (left @ right) * scale, "
     "computed in float32, to dst."},
    {NULL, NULL, 0, NULL},
};

int npar_add_lowrank(PyObject *module) { return PyModule_AddFunctions(module, methods); }
