/* Threads, walks that use them, and the overlap of views. */
#include <pthread.h>
#include <signal.h>
#include <string.h>

#include "core/matrix.h"
#include "core/threads.h"
#include "core/walk.h"
#include "tests/fixtures.h"

enum { ROWS = 1030, COLS = 2100, PARTS = 3, WORKERS = NPAR_MAX_THREADS + 2, SMALL_BYTES = 512 };
static const npar_poll no_poll = {NULL, NULL};

typedef struct {
    int calls;
    bool on_caller, signals_blocked;
} visit;

static pthread_t caller;

static void record(void *arg, int worker) {
    visit *seen = (visit *)arg + worker;
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    *seen = (visit){seen->calls + 1, pthread_equal(pthread_self(), caller), sigismember(&blocked, SIGINT)};
}

/* The caller is worker 0, and may be any other. */
static void check_threads(void) {
    static visit visits[WORKERS];
    caller = pthread_self();
    npar_run_threads(WORKERS, record, visits);
    for (int i = 0; i < WORKERS; i++) {
        REQUIRE(visits[i].calls == 1 && visits[i].signals_blocked == !visits[i].on_caller);
        REQUIRE(visits[i].on_caller || i > 0);
    }
}

static void check_threaded_walks(void) {
    const int64_t part_cols = COLS / PARTS, part_bytes = 4 * ROWS * part_cols, origin[2] = {0, 0};
    arena source = guarded(4 * ROWS * COLS), target = guarded(4 * ROWS * COLS);
    npar_view whole = {source.start, NPAR_RAW32, 2, {ROWS, COLS}, {4 * COLS, 4}}, shards[PARTS];
    npar_pair pairs[PARTS];
    for (int i = 0; i < PARTS; i++) {
        shards[i] =
            (npar_view){target.start + i * part_bytes, NPAR_RAW32, 2, {ROWS, part_cols}, {4, 4 * ROWS}};
        npar_view_cut(&pairs[i].dst, &shards[i], 1, 1, 0, part_cols);
        npar_view_cut(&pairs[i].src, &whole, 1, 1, i * part_cols, part_cols);
    }
    npar_set_thread_count(4);
    npar_walk_copy(pairs, PARTS, no_poll);
    for (int64_t i = 0; i < ROWS * COLS; i++)
        REQUIRE(memcmp(source.start + 4 * i, target.start + 4 * (i % COLS * ROWS + i / COLS), 4) == 0);

    npar_matrix all = {source.start, 4 * COLS, 4, NPAR_RAW32};
    uint64_t expected = npar_matrix_fingerprint(&all, ROWS, COLS, 0, COLS), sum = 0;
    for (int i = 0; i < PARTS; i++)
        sum += npar_walk_fingerprint(&shards[i], (int64_t[]){0, i * part_cols}, whole.shape, no_poll);
    REQUIRE(sum == expected && npar_walk_fingerprint(&whole, origin, whole.shape, no_poll) == expected);

    npar_view transposed = {target.start, NPAR_RAW32, 2, {ROWS, COLS}, {4, 4 * ROWS}};
    REQUIRE(npar_walk_equal(&(npar_pair){whole, transposed}, no_poll));
    source.start[4 * ROWS * COLS - 1] ^= 1;
    REQUIRE(!npar_walk_equal(&(npar_pair){whole, transposed}, no_poll));
}

static npar_view any_view(char *memory) {
    npar_view view = {.data = memory + SMALL_BYTES / 2 + below(32),
                      .dtype = (npar_dtype)below(NPAR_RAW64),
                      .rank = (int)below(4)};
    for (int axis = 0; axis < view.rank; axis++) {
        view.shape[axis] = 1 + below(4);
        view.strides[axis] = below(41) - 20;
    }
    return view;
}

/* Sets `bit` in every byte of the view. Returns the bits that were already set in any of them. */
static int paint(const npar_view *view, char bit) {
    int found = 0;
    for (int64_t i = 0; i < npar_view_count(view); i++) {
        char *at = view->data;
        for (int64_t axis = 0, rest = i; axis < view->rank; rest /= view->shape[axis++])
            at += rest % view->shape[axis] * view->strides[axis];
        for (int64_t byte = 0; byte < npar_dtype_size(view->dtype); byte++) {
            found |= at[byte];
            at[byte] |= bit;
        }
    }
    return found;
}

static void check_overlap(void) {
    for (int round = 0; round < 20000; round++) {
        char memory[SMALL_BYTES] = {0};
        npar_view a = any_view(memory), b = any_view(memory);
        if (paint(&a, 1)) REQUIRE(npar_view_overlaps_itself(&a));
        REQUIRE(npar_views_overlap(&a, &b) == (paint(&b, 2) & 1));
    }
}

int main(void) {
    check_threads();
    check_threaded_walks();
    check_overlap();
    puts("walks: passed");
    return 0;
}
