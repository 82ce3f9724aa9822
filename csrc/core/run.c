/* Hands tiles out to threads. A tile gets its place in each of its files when it is handed out, so tiles
 * only ever wait for earlier ones. */
#include <stdlib.h>
#include <time.h>

#include "core/runner.h"

#define POLL_NANOSECONDS 50000000
#define LOOKAHEAD 64 /* tasks among which a thread looks for files that no other is writing */
#define FLUSHERS 4

bool npar_fail(npar_runner *runner, npar_code code, int64_t index, int error) {
    pthread_mutex_lock(&runner->lock);
    if (!runner->stopped) runner->result = (npar_result){code, index, error};
    runner->stopped = true;
    if (code == NPAR_STOPPED) runner->cancelled = true;
    pthread_cond_broadcast(&runner->changed);
    pthread_mutex_unlock(&runner->lock);
    return false;
}

static void poll_host(npar_worker *worker) {
    npar_runner *runner = worker->runner;
    const npar_host *host = &runner->run->host;
    pthread_mutex_lock(&runner->lock);
    int64_t count = runner->finished_count - worker->reported;
    pthread_mutex_unlock(&runner->lock);
    if (!host->poll(host->context, runner->done, runner->finished + worker->reported, count))
        npar_fail(runner, NPAR_STOPPED, 0, 0);
    worker->reported += count;
    worker->polled = npar_sys_nanoseconds();
}

bool npar_proceed(npar_worker *worker) {
    if (worker->caller && npar_sys_nanoseconds() - worker->polled >= POLL_NANOSECONDS) poll_host(worker);
    return !worker->runner->stopped;
}

void npar_wait(npar_worker *worker) {
    npar_runner *runner = worker->runner;
    if (!worker->caller) {
        pthread_cond_wait(&runner->changed, &runner->lock);
        return;
    }
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += POLL_NANOSECONDS / 2;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_cond_timedwait(&runner->changed, &runner->lock, &until);
    if (npar_sys_nanoseconds() - worker->polled < POLL_NANOSECONDS) return;
    pthread_mutex_unlock(&runner->lock);
    poll_host(worker);
    pthread_mutex_lock(&runner->lock);
}

static const npar_task *task_at(const npar_runner *runner, int64_t index) {
    return (const npar_task *)runner->plan->tasks.items + index;
}

/* The bands of a task that are parts of files. */
static int64_t file_bands(const npar_runner *runner, const npar_task *task, const npar_band **bands) {
    *bands = (const npar_band *)runner->plan->bands.items + task->first;
    return runner->job->kind == NPAR_WRITE ? task->count : 0;
}

static bool opens_file(const npar_runner *runner, const npar_band *band) {
    return band->low == runner->plan->extents[band->file].start;
}

/* How many tiles the task's next one might have to wait for, or -1 if it cannot be handed out yet. */
static int64_t contention(const npar_runner *runner, int64_t index) {
    const npar_band *bands;
    int64_t most = 0, opens = 0;
    for (int64_t i = file_bands(runner, task_at(runner, index), &bands); i--;) {
        const npar_output *output = &runner->outputs[bands[i].file];
        most = npar_max(most, output->tiles);
        if (runner->pending[index].tile) continue;
        if (output->issued != bands[i].low) return -1;
        opens += opens_file(runner, &bands[i]);
    }
    /* Tasks taken in order need `open_files` at most, and those taken early leave them as many. */
    int64_t limit = runner->job->sizes.open_files * (index == runner->oldest ? 2 : 1);
    return opens && runner->open + opens > limit ? -1 : most;
}

/* The link to the task that should go next, or null. */
static int64_t *choose(npar_runner *runner) {
    int64_t *best = NULL, least = INT64_MAX, *link = &runner->oldest;
    for (int n = 0; n < LOOKAHEAD && least && *link < runner->plan->tasks.count; n++) {
        int64_t waits = contention(runner, *link);
        if (waits >= 0 && waits < least) {
            best = link;
            least = waits;
        }
        link = &runner->pending[*link].next;
    }
    return best;
}

static const npar_task *take(npar_worker *worker, int64_t *tile) {
    npar_runner *runner = worker->runner;
    const npar_task *task = NULL;
    int64_t *link = NULL;
    pthread_mutex_lock(&runner->lock);
    while (!runner->stopped && runner->oldest < runner->plan->tasks.count && !(link = choose(runner)))
        npar_wait(worker);
    if (link) {
        npar_pending *pending = &runner->pending[*link];
        task = task_at(runner, *link);
        *tile = pending->tile++;
        bool last = pending->tile == task->tiles;
        if (last) *link = pending->next;
        const npar_band *bands;
        for (int64_t i = file_bands(runner, task, &bands); i--;) {
            npar_output *output = &runner->outputs[bands[i].file];
            output->tiles++;
            if (last) output->issued = bands[i].high;
            if (!*tile) runner->open += opens_file(runner, &bands[i]);
            if (last && bands[i].high == runner->plan->extents[bands[i].file].end) output->all_issued = true;
        }
        if (last) pthread_cond_broadcast(&runner->changed);
    }
    pthread_mutex_unlock(&runner->lock);
    return task;
}

static void retire(npar_runner *runner, const npar_task *task) {
    const npar_band *bands;
    int64_t whole[NPAR_MOST_BANDS], count = 0;
    pthread_mutex_lock(&runner->lock);
    for (int64_t i = file_bands(runner, task, &bands); i--;) {
        npar_output *output = &runner->outputs[bands[i].file];
        if (!--output->tiles && output->all_issued) whole[count++] = bands[i].file;
    }
    pthread_mutex_unlock(&runner->lock);
    while (count) npar_output_finish(runner, whole[--count]);
}

static void *work(void *argument) {
    npar_worker *worker = argument;
    npar_runner *runner = worker->runner;
    worker->buffer = npar_sys_buffer(runner->plan->buffer);
    worker->stores = npar_sys_zeroed(runner->run->open_reads, sizeof *worker->stores);
    if (!worker->buffer || !worker->stores) npar_fail(runner, NPAR_NO_MEMORY, 0, 0);
    const npar_task *task;
    for (int64_t tile;
         npar_proceed(worker) && (task = take(worker, &tile)) && npar_tile_run(worker, task, tile);)
        retire(runner, task);
    npar_input_close(worker);
    void *owned[] = {worker->buffer, worker->window,      worker->factors,
                     worker->stores, worker->wants.items, worker->pairs.items};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);

    pthread_mutex_lock(&runner->lock);
    runner->run->bytes_read += worker->bytes_read;
    if (!--runner->working) pthread_cond_broadcast(&runner->flushable);
    pthread_cond_broadcast(&runner->changed);
    pthread_mutex_unlock(&runner->lock);
    return NULL;
}

/* Counts a thread in `*running` from before it starts. A thread that cannot start is simply not missed. */
static bool start(npar_runner *runner, int64_t *running, pthread_t *thread, void *(*function)(void *),
                  void *argument) {
    pthread_mutex_lock(&runner->lock);
    bool started = !npar_sys_thread(thread, function, argument);
    *running += started;
    pthread_mutex_unlock(&runner->lock);
    return started;
}

static void run_threads(npar_runner *runner, npar_worker *workers, int64_t count) {
    pthread_t flushers[FLUSHERS];
    int64_t flushing = 0, working = 1;
    int64_t wanted =
        runner->run->flush || runner->run->uncached ? npar_min(runner->job->files.count, FLUSHERS) : 0;
    runner->working = 1;
    while (flushing < wanted &&
           start(runner, &runner->flushing, &flushers[flushing], npar_output_flusher, runner))
        flushing++;
    for (int64_t i = 0; i < count; i++)
        workers[i] = (npar_worker){.runner = runner, .caller = !i, .polled = npar_sys_nanoseconds()};
    while (working < count &&
           start(runner, &runner->working, &workers[working].thread, work, &workers[working]))
        working++;

    work(workers);
    pthread_mutex_lock(&runner->lock);
    while (runner->working || runner->flushing) npar_wait(workers);
    pthread_mutex_unlock(&runner->lock);
    while (--working) pthread_join(workers[working].thread, NULL);
    while (flushing) pthread_join(flushers[--flushing], NULL);
    for (int64_t i = 0; i < runner->job->files.count; i++)
        if (runner->outputs[i].fd >= 0) npar_sys_close(runner->outputs[i].fd);
    poll_host(workers);
}

static bool prepare(npar_runner *runner) {
    const npar_job *job = runner->job;
    if (!(runner->crcs = npar_sys_zeroed(job->slots.count, sizeof *runner->crcs)) ||
        !(runner->needs_crc = npar_sys_zeroed(job->slots.count, sizeof *runner->needs_crc)) ||
        !(runner->ledgers = npar_sys_zeroed(job->checksums.count, sizeof *runner->ledgers)) ||
        !(runner->outputs = npar_sys_zeroed(job->files.count, sizeof *runner->outputs)) ||
        !(runner->unflushed = npar_sys_zeroed(job->files.count, sizeof *runner->unflushed)) ||
        !(runner->finished = npar_sys_zeroed(job->files.count, sizeof *runner->finished)) ||
        !(runner->pending = npar_sys_zeroed(runner->plan->tasks.count, sizeof *runner->pending)))
        return false;
    for (int64_t i = 0; i < job->patches.count; i++) runner->needs_crc[job->patches.at[i].slot] = true;
    for (int64_t i = 0; i < runner->plan->tasks.count; i++) runner->pending[i].next = i + 1;
    for (int64_t i = 0; i < job->files.count; i++) {
        runner->outputs[i].fd = -1;
        runner->outputs[i].written = runner->outputs[i].issued = runner->plan->extents[i].start;
    }
    return true;
}

static int64_t useful_threads(const npar_runner *runner) {
    int64_t tiles = 0;
    for (int64_t i = 0; i < runner->plan->tasks.count && tiles < runner->run->threads; i++)
        tiles += task_at(runner, i)->tiles;
    return npar_max(npar_min(tiles, runner->run->threads), 1);
}

npar_result npar_plan_run(const npar_plan *plan, npar_run *run) {
    if (run->window < 16 || run->open_reads < 1) return npar_result_of(NPAR_BAD_TABLE, 0);
    npar_runner runner = {.plan = plan,
                          .job = plan->job,
                          .run = run,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER,
                          .flushable = PTHREAD_COND_INITIALIZER};
    int64_t count = useful_threads(&runner);
    npar_worker *workers = npar_sys_zeroed(count, sizeof *workers);
    run->bytes_read = 0;
    if (workers && prepare(&runner))
        run_threads(&runner, workers, count);
    else
        runner.result.code = NPAR_NO_MEMORY;
    run->bytes_written = runner.bytes_written;

    for (int64_t i = 0; runner.ledgers && i < plan->job->checksums.count; i++) {
        if (run->checked) run->checked[i] = runner.ledgers[i].summed == plan->job->checksums.at[i].size;
        free(runner.ledgers[i].claimed.items);
    }
    void *owned[] = {workers,        (void *)runner.crcs, runner.needs_crc, runner.ledgers,
                     runner.outputs, runner.unflushed,    runner.finished,  runner.pending};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);
    pthread_cond_destroy(&runner.changed);
    pthread_cond_destroy(&runner.flushable);
    pthread_mutex_destroy(&runner.lock);
    return runner.result;
}
