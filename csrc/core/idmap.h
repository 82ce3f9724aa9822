/* A hash map from 64-bit keys to indices, sized once. One thread uses it at a time. */
#ifndef NPAR_IDMAP_H
#define NPAR_IDMAP_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t key;
    int64_t index; /* negative in an empty slot, so that no key is reserved */
} npar_idmap_slot;

typedef struct {
    npar_idmap_slot *slots;
    size_t mask;
} npar_idmap;

/* How many slots a map of up to `keys` distinct keys needs, or 0 if their bytes would overflow size_t. */
size_t npar_idmap_slots(size_t keys);

/* An empty map in the caller's `slots`, whose `count` came from npar_idmap_slots. */
npar_idmap npar_idmap_over(npar_idmap_slot *slots, size_t count);

/* Returns the index of `key`. A new key first takes `index`, which is not negative. */
int64_t npar_idmap_intern(npar_idmap *map, uint64_t key, int64_t index);

#endif
