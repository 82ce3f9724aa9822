/* Files being written, front to back unless each write is slow, then flushed away from the threads that copy.
 */
#include <sched.h>
#include <string.h>

#include "core/crc32.h"
#include "core/runner.h"

/* A thread that sleeps through its turn delays the next until that sleeps too, and so on for the whole file.
 */
#define SPIN_NANOSECONDS 2000000
/* So many writes in a row, each asleep for so long, show storage that would take several at once. */
#define SLOW_WRITES 4
#define SLOW_NANOSECONDS 300000
#define WRITE_BACK ((int64_t)8 << 20)
#define CACHED_BEHIND (4 * WRITE_BACK)

/* A range of a file, and its bytes. */
typedef struct {
    int64_t file, low, high;
    char *data;
    int64_t slot, stop; /* the first slot that ends after `low`, and the end of the file's slots */
} chunk;

static int64_t slot_start(const npar_job *job, int64_t slot) {
    return job->stored.at[job->slots.at[slot].stored].offset;
}

static int64_t slot_end(const npar_job *job, int64_t slot) {
    return slot_start(job, slot) + job->slots.at[slot].size;
}

static int64_t file_size(const npar_runner *runner, int64_t file) {
    return runner->plan->extents[file].end - runner->plan->extents[file].start;
}

static chunk make_chunk(const npar_runner *runner, int64_t file, int64_t low, int64_t high, char *data) {
    const npar_extent *extent = &runner->plan->extents[file];
    chunk c = {file, low - extent->start, high - extent->start,
               data, extent->slot,        extent->slot + runner->job->files.at[file].slots};
    for (int64_t stop = c.stop; c.slot < stop;) {
        int64_t middle = (c.slot + stop) / 2;
        if (slot_end(runner->job, middle) <= c.low)
            c.slot = middle + 1;
        else
            stop = middle;
    }
    return c;
}

static void add_crcs(npar_runner *runner, const chunk *c) {
    const npar_job *job = runner->job;
    for (int64_t slot = c->slot; slot < c->stop && slot_start(job, slot) < c->high; slot++) {
        if (!runner->needs_crc[slot]) continue;
        int64_t low = npar_max(slot_start(job, slot), c->low), high = npar_min(slot_end(job, slot), c->high);
        uint32_t crc = npar_crc32(c->data + (low - c->low), high - low);
        runner->crcs[slot] ^= npar_crc32_share(crc, slot_end(job, slot) - high);
    }
}

/* Copies a range of a file's frame, with the CRCs that belong in it. */
static void copy_frame(const npar_runner *runner, int64_t file, int64_t low, int64_t high, char *data) {
    memcpy(data, runner->run->destinations[file].frame + low, (size_t)(high - low));
    const npar_patch *patches = runner->job->patches.at;
    int64_t first = runner->plan->extents[file].patch, end = first + runner->job->files.at[file].patches;
    for (int64_t stop = end; first < stop;) {
        int64_t middle = (first + stop) / 2;
        if (patches[middle].position + 4 <= low)
            first = middle + 1;
        else
            stop = middle;
    }
    for (; first < end && patches[first].position < high; first++) {
        uint32_t crc = runner->crcs[patches[first].slot];
        for (int64_t at = patches[first].position, i = 0; i < 4; i++, at++, crc >>= 8)
            if (at >= low && at < high) data[at - low] = (char)(crc & 0xFF);
    }
}

/* Fills the gaps between the slots. In the chunk's turn, every CRC that it holds is complete. */
static void add_frame(const npar_runner *runner, const chunk *c) {
    const npar_job *job = runner->job;
    for (int64_t at = c->low, slot = c->slot; at < c->high; slot++) {
        bool last = slot == c->stop;
        int64_t end = last ? file_size(runner, c->file) : slot_start(job, slot);
        int64_t shift = end - (last ? job->files.at[c->file].frame_size : job->slots.at[slot].position);
        if (at < end)
            copy_frame(runner, c->file, at - shift, npar_min(end, c->high) - shift, c->data + (at - c->low));
        at = last ? c->high : slot_end(job, slot);
    }
}

/* Sleeps until at most `ahead` bytes are left to be written before `position`. */
static void await_written(npar_worker *worker, const npar_output *output, int64_t position, int64_t ahead) {
    npar_runner *runner = worker->runner;
    if (output->written >= position - ahead) return;
    pthread_mutex_lock(&runner->lock);
    while (output->written < position - ahead && !runner->stopped) npar_wait(worker);
    pthread_mutex_unlock(&runner->lock);
}

/* Only the next in line stays awake, and it gives way to any thread that needs its processor. */
static bool await_turn(npar_worker *worker, const npar_output *output, int64_t low, int64_t high) {
    npar_runner *runner = worker->runner;
    await_written(worker, output, low, npar_max(high - low, runner->job->sizes.tile));
    for (int64_t until = npar_sys_nanoseconds() + SPIN_NANOSECONDS;
         output->written != low && npar_sys_nanoseconds() < until;)
        sched_yield();
    await_written(worker, output, low, 0);
    return !runner->stopped;
}

static bool checked(npar_runner *runner, int64_t file, int error) {
    return !error || npar_fail(runner, NPAR_WRITE_FAILED, file, error);
}

static void pass_turn(npar_runner *runner, const chunk *c) {
    runner->outputs[c->file].written = runner->plan->extents[c->file].start + c->high;
    pthread_mutex_lock(&runner->lock);
    pthread_cond_broadcast(&runner->changed);
    pthread_mutex_unlock(&runner->lock);
}

static bool append(npar_runner *runner, const chunk *c) {
    npar_output *output = &runner->outputs[c->file];
    int64_t sleeps = npar_sys_sleeps(), started = npar_sys_nanoseconds();
    if (!checked(runner, c->file, npar_sys_write(output->fd, c->data, c->high - c->low, -1))) return false;
    bool slow = npar_sys_nanoseconds() - started > SLOW_NANOSECONDS && npar_sys_sleeps() != sleeps;
    output->slow_writes = slow ? output->slow_writes + 1 : 0;
    if (output->slow_writes == SLOW_WRITES) output->overlaps = npar_sys_writes_anywhere(output->fd);
    return true;
}

/* Called in the chunk's turn, which it passes on. */
static bool send(npar_runner *runner, const chunk *c) {
    const npar_host *host = &runner->run->host;
    const char *path = runner->run->destinations[c->file].path;
    npar_output *output = &runner->outputs[c->file];
    int64_t size = file_size(runner, c->file);
    if (output->overlaps) {
        pass_turn(runner, c);
        return checked(runner, c->file, npar_sys_write(output->fd, c->data, c->high - c->low, c->low));
    }
    if (!path) {
        if (!host->write(host->context, c->file, c->data, c->high - c->low, c->high == size))
            return npar_fail(runner, NPAR_STOPPED, 0, 0);
    } else if ((!c->low && !checked(runner, c->file, npar_sys_create(path, size, &output->fd))) ||
               !append(runner, c)) {
        return false;
    }
    pass_turn(runner, c);
    return true;
}

/* Keeps the disk busy from the start, so that little is left for the flush. */
static bool write_back(npar_runner *runner, const chunk *c) {
    int fd = runner->outputs[c->file].fd;
    int64_t low = c->low - c->low % WRITE_BACK;
    int64_t high = c->high == file_size(runner, c->file) ? c->high : c->high - c->high % WRITE_BACK;
    if (!checked(runner, c->file, npar_sys_write_back(fd, low, high - low, false))) return false;
    if (!runner->run->uncached || low < CACHED_BEHIND) return true;
    if (!checked(runner, c->file, npar_sys_write_back(fd, low - CACHED_BEHIND, high - low, true)))
        return false;
    npar_sys_uncache(fd, low - CACHED_BEHIND, high - low);
    return true;
}

static bool settles(const npar_runner *runner, int64_t file) {
    return runner->outputs[file].fd >= 0 && (runner->run->flush || runner->run->uncached);
}

bool npar_output_append(npar_worker *worker, int64_t file, int64_t low, int64_t high, char *data) {
    npar_runner *runner = worker->runner;
    chunk c = make_chunk(runner, file, low, high, data);
    add_crcs(runner, &c);
    if (!await_turn(worker, &runner->outputs[file], low, high)) return false;
    add_frame(runner, &c);
    if (!send(runner, &c)) return false;
    runner->bytes_written += high - low;
    runner->done += high - low;
    return !settles(runner, file) || write_back(runner, &c);
}

/* Waits in slices, since a flush itself cannot be interrupted. */
static bool await_disk(npar_runner *runner, int64_t file) {
    for (int64_t at = 0; at < file_size(runner, file) && !runner->cancelled; at += WRITE_BACK)
        if (!checked(runner, file, npar_sys_write_back(runner->outputs[file].fd, at, WRITE_BACK, true)))
            return false;
    return !runner->cancelled;
}

static void close_file(npar_runner *runner, int64_t file, bool whole) {
    int *fd = &runner->outputs[file].fd;
    if (*fd >= 0) {
        if (whole && runner->run->flush)
            whole = !runner->cancelled && checked(runner, file, npar_sys_flush(*fd));
        if (runner->run->uncached) npar_sys_uncache(*fd, 0, file_size(runner, file));
        whole &= checked(runner, file, npar_sys_close(*fd));
        *fd = -1;
    }
    pthread_mutex_lock(&runner->lock);
    if (whole) runner->finished[runner->finished_count++] = file;
    runner->open--;
    pthread_cond_broadcast(&runner->changed);
    pthread_mutex_unlock(&runner->lock);
}

void npar_output_finish(npar_runner *runner, int64_t file) {
    pthread_mutex_lock(&runner->lock);
    bool queued = runner->flushing && settles(runner, file);
    if (queued) {
        runner->unflushed[runner->unflushed_stop++] = file;
        pthread_cond_signal(&runner->flushable);
    }
    pthread_mutex_unlock(&runner->lock);
    if (!queued) close_file(runner, file, !settles(runner, file) || await_disk(runner, file));
}

/* Takes all the files that are waiting, and flushes none until the data of each is on disk: the first flush
 * then commits the filesystem's journal for all of them. */
void *npar_output_flusher(void *argument) {
    enum { MOST = 64 };
    npar_runner *runner = argument;
    pthread_mutex_lock(&runner->lock);
    while (runner->working || runner->unflushed_first < runner->unflushed_stop) {
        const int64_t *files = runner->unflushed + runner->unflushed_first;
        int64_t count = npar_min(runner->unflushed_stop - runner->unflushed_first, MOST);
        if (!count) {
            pthread_cond_wait(&runner->flushable, &runner->lock);
            continue;
        }
        runner->unflushed_first += count;
        pthread_mutex_unlock(&runner->lock);
        bool whole[MOST];
        for (int64_t i = 0; i < count; i++) whole[i] = await_disk(runner, files[i]);
        for (int64_t i = 0; i < count; i++) close_file(runner, files[i], whole[i]);
        pthread_mutex_lock(&runner->lock);
    }
    runner->flushing--;
    pthread_cond_broadcast(&runner->changed);
    pthread_mutex_unlock(&runner->lock);
    return NULL;
}
