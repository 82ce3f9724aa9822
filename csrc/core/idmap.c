#include "core/idmap.h"

size_t npar_idmap_slots(size_t keys) {
    if (keys > SIZE_MAX / 4 / sizeof(npar_idmap_slot)) return 0;
    /* At most half full, so that probes are short and always end at an empty slot. */
    size_t count = 2;
    while (count < 2 * keys) count *= 2;
    return count;
}

npar_idmap npar_idmap_over(npar_idmap_slot *slots, size_t count) {
    for (size_t i = 0; i < count; i++) slots[i] = (npar_idmap_slot){.index = -1};
    return (npar_idmap){slots, count - 1};
}

/* Addresses are aligned and evenly spaced, so every bit of a key must reach the low bits. */
static uint64_t scatter(uint64_t key) {
    key = (key ^ key >> 32) * UINT64_C(0x9e3779b97f4a7c15);
    key = (key ^ key >> 29) * UINT64_C(0xbf58476d1ce4e5b9);
    return key ^ key >> 32;
}

int64_t npar_idmap_intern(npar_idmap *map, uint64_t key, int64_t index) {
    for (size_t at = scatter(key);; at++) {
        npar_idmap_slot *slot = &map->slots[at & map->mask];
        if (slot->index < 0) *slot = (npar_idmap_slot){key, index};
        if (slot->key == key) return slot->index;
    }
}
