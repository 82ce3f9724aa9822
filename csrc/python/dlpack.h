/* The part of the DLPack 1.x ABI through which torch describes a tensor with no Python call. */
#ifndef NPAR_DLPACK_H
#define NPAR_DLPACK_H

#include <stdint.h>

#define DLPACK_CAPSULE_NAME "dlpack_exchange_api"
enum { DLPACK_MAJOR = 1, DLPACK_CPU = 1, DLPACK_COMPLEX = 5 };

typedef struct {
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    const int64_t *shape, *strides; /* strides in elements */
    uint64_t byte_offset;
} dlpack_tensor;

typedef struct {
    uint32_t major, minor;
    void *older_api, *allocate, *export_owned, *import_owned;
    /* May be NULL. The result is valid until Python code next runs. */
    int (*describe)(void *object, dlpack_tensor *tensor);
} dlpack_api;

#endif
