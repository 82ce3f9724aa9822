/* Reading stores, and checking what was read against its checksums. */
#include <stdlib.h>
#include <string.h>

#include "core/crc32.h"
#include "core/nibbles.h"
#include "core/runner.h"

#define NEARBY ((int64_t)32 << 20) /* bytes behind a thread's reads where others may still be reading */

/* Drops the stretch up to `stop` from the page cache, unless it seems to have been there before this run.
 * RWF_DONTCACHE would know for sure, but it has a page that two tiles share read from disk twice. */
static void uncache(npar_open_store *open, int64_t stop) {
    int64_t disk_reads = npar_sys_disk_reads();
    if (disk_reads - open->disk_reads >= (stop - open->low) / 2)
        npar_sys_uncache(open->fd, open->low, stop - open->low);
    open->low = stop;
    open->disk_reads = disk_reads;
}

static void note_read(npar_open_store *open, int64_t low, int64_t high) {
    if (open->low == open->high || low > open->high + NEARBY || high < open->low - NEARBY) {
        uncache(open, open->high);
        open->low = open->high = low;
    }
    if (open->high - open->low >= 2 * NEARBY) uncache(open, open->high - NEARBY);
    open->low = npar_min(open->low, low);
    open->high = npar_max(open->high, high);
}

static void close_store(npar_open_store *open) {
    if (open->low < open->high) uncache(open, open->high);
    npar_sys_close(open->fd);
}

/* Each thread has descriptors of its own, which need no lock. The one used longest ago makes room. */
static int open_store(npar_worker *worker, int64_t store, npar_open_store **open) {
    npar_open_store *stores = worker->stores;
    int64_t found = -1, oldest = 0;
    for (int64_t n = 0; n < worker->store_count && found < 0; n++) {
        int64_t i = (worker->last_store + n) % worker->store_count;
        if (stores[i].store == store) found = i;
        if (stores[i].used < stores[oldest].used) oldest = i;
    }
    if (found < 0) {
        if (worker->store_count == worker->runner->run->open_reads) {
            close_store(&stores[oldest]);
            stores[oldest] = stores[--worker->store_count];
        }
        int fd, error = npar_sys_open(worker->runner->run->places[store], &fd);
        if (error) return error;
        if (worker->runner->run->opened) {
            pthread_mutex_lock(&worker->runner->lock);
            worker->runner->run->opened[store] = true;
            pthread_mutex_unlock(&worker->runner->lock);
        }
        found = worker->store_count++;
        stores[found] = (npar_open_store){.store = store, .fd = fd};
    }
    worker->last_store = found;
    stores[found].used = ++worker->store_uses;
    *open = &stores[found];
    return 0;
}

void npar_input_close(npar_worker *worker) {
    while (worker->store_count) close_store(&worker->stores[--worker->store_count]);
}

static bool read_bytes(npar_worker *worker, int64_t store, int64_t offset, char *data, int64_t size) {
    npar_runner *runner = worker->runner;
    const npar_run *run = runner->run;
    if (!npar_proceed(worker)) return false;
    worker->bytes_read += size;
    if (runner->job->stores.at[store].kind == NPAR_IN_HOST)
        return run->host.read(run->host.context, store, offset, data, size) ||
               npar_fail(runner, NPAR_STOPPED, 0, 0);
    npar_open_store *open;
    int error = open_store(worker, store, &open);
    if (!error && run->uncached) note_read(open, offset, offset + size);
    if (!error) error = npar_sys_read(open->fd, data, size, offset);
    if (error == NPAR_END_OF_FILE) return npar_fail(runner, NPAR_READ_SHORT, store, 0);
    return !error || npar_fail(runner, NPAR_READ_FAILED, store, error);
}

bool npar_input_read(npar_worker *worker, int64_t store, int64_t offset, char *data, int64_t size) {
    const npar_store *from = &worker->runner->job->stores.at[store];
    if (!from->packed) return read_bytes(worker, store, offset, data, size);
    int64_t bytes = npar_packed_bytes(offset, size);
    if (!read_bytes(worker, store, offset / 2, data + size - bytes, bytes)) return false;
    npar_unpack_nibbles(data, offset, size, (const char *)from->codes);
    return true;
}

typedef struct {
    int64_t low, high;
} interval;

/* Shrinks `*part` to its first stretch that has not been claimed, which may be empty, and claims that.
 * False if memory runs out. */
static bool claim(npar_list *claimed, interval *part) {
    interval *all = claimed->items;
    int64_t after = 0;
    for (int64_t stop = claimed->count; after < stop;) {
        int64_t middle = (after + stop) / 2;
        if (all[middle].low <= part->low)
            after = middle + 1;
        else
            stop = middle;
    }
    if (after) part->low = npar_min(npar_max(part->low, all[after - 1].high), part->high);
    if (after < claimed->count) part->high = npar_min(part->high, all[after].low);
    if (part->low == part->high) return true;

    bool joins_last = after && all[after - 1].high == part->low;
    bool joins_next = after < claimed->count && all[after].low == part->high;
    if (joins_last && joins_next) {
        all[after - 1].high = all[after].high;
        memmove(all + after, all + after + 1, (size_t)(--claimed->count - after) * sizeof *all);
    } else if (joins_last) {
        all[after - 1].high = part->high;
    } else if (joins_next) {
        all[after].low = part->low;
    } else {
        if (!npar_list_push(claimed, sizeof *all)) return false;
        all = claimed->items;
        memmove(all + after + 1, all + after, (size_t)(claimed->count - 1 - after) * sizeof *all);
        all[after] = *part;
    }
    return true;
}

bool npar_input_verify(npar_worker *worker, int64_t stored, int64_t offset, const char *data, int64_t size) {
    npar_runner *runner = worker->runner;
    int64_t index = runner->job->stored.at[stored].checksum;
    if (index < 0 || !runner->plan->verified[index]) return true;
    const npar_checksum *sum = &runner->job->checksums.at[index];
    npar_ledger *ledger = &runner->ledgers[index];
    int64_t end = sum->offset + sum->size, stop = npar_min(offset + size, end);
    for (interval part = {npar_max(offset, sum->offset), stop}; part.low < stop;
         part = (interval){part.high, stop}) {
        pthread_mutex_lock(&runner->lock);
        bool whole = ledger->summed == sum->size, allocated = whole || claim(&ledger->claimed, &part);
        pthread_mutex_unlock(&runner->lock);
        if (!allocated) return npar_fail(runner, NPAR_NO_MEMORY, 0, 0);
        if (whole || part.low == part.high) break;

        uint32_t crc = npar_crc32(data + (part.low - offset), part.high - part.low);
        crc = npar_crc32_share(crc, end - part.high);
        pthread_mutex_lock(&runner->lock);
        crc = ledger->crc ^= crc;
        whole = (ledger->summed += part.high - part.low) == sum->size;
        if (whole) {
            free(ledger->claimed.items);
            ledger->claimed = (npar_list){0};
        }
        pthread_mutex_unlock(&runner->lock);
        if (whole && crc != sum->crc) return npar_fail(runner, NPAR_BAD_CHECKSUM, index, 0);
    }
    return true;
}
