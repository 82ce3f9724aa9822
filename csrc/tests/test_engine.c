/* Cuts a file's matrix by columns into several files and joins those again, while system calls fail. */
#undef NDEBUG
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "core/crc32.h"
#include "core/run.h"

enum { ROWS = 24, COLS = 48, PARTS = 4, WIDTH = COLS / PARTS, HEAD = 5, FRAME = HEAD + 4 };
enum { WHOLE = ROWS * COLS, PART = ROWS * WIDTH };
enum { SOURCE = PARTS, JOINED, FILES };

static char folder[] = "/tmp/neuronpar-XXXXXX", paths[FILES][64];
static char contents[FILES][FRAME + WHOLE];
static const char frame[] = "head:????";

static int64_t data_size(int64_t file) { return file < PARTS ? PART : WHOLE; }

static uint32_t data_crc(int64_t file) { return npar_crc32(contents[file] + HEAD, data_size(file)); }

static void put_file(int file) {
    FILE *stream = fopen(paths[file], "wb");
    assert(stream && fwrite(contents[file], (size_t)(FRAME + data_size(file)), 1, stream) == 1 &&
           !fclose(stream));
}

static bool file_is_right(int64_t file) {
    char found[FRAME + WHOLE + 1];
    FILE *stream = fopen(paths[file], "rb");
    if (!stream) return false;
    size_t size = fread(found, 1, sizeof found, stream);
    fclose(stream);
    return size == (size_t)(FRAME + data_size(file)) && !memcmp(found, contents[file], size);
}

static void make_files(void) {
    assert(mkdtemp(folder));
    for (int file = 0; file < FILES; file++) {
        snprintf(paths[file], sizeof paths[file], "%s/%d", folder, file);
        memcpy(contents[file], frame, HEAD);
        for (int i = 0; i < data_size(file); i++) {
            int position = file < PARTS ? i / WIDTH * COLS + file * WIDTH + i % WIDTH : i;
            contents[file][HEAD + i] = (char)(position * 7 + position / 256);
        }
        for (int i = 0; i < 4; i++)
            contents[file][HEAD + data_size(file) + i] = (char)(data_crc(file) >> 8 * i);
        put_file(file);
    }
}

/* A job that reads the files from `from` on and writes, or is compared with, those from `to` on. */
typedef struct {
    npar_job_kind kind;
    int from, reads, to, writes;
    int64_t threads, open_files, gap;
    bool flush;

    int64_t bytes_read, finished;
    uint64_t differences;
} trial;

static bool on_poll(void *context, int64_t done, const int64_t *finished, int64_t count) {
    trial *t = context;
    assert(done <= WHOLE + PARTS * FRAME);
    for (int64_t i = 0; i < count; i++) assert(file_is_right(t->to + finished[i]));
    t->finished += count;
    return true;
}

static npar_rect rect_of(int file, int64_t stored) {
    npar_box box = file < PARTS ? (npar_box){0, file * WIDTH, ROWS, WIDTH} : (npar_box){0, 0, ROWS, COLS};
    return (npar_rect){0, box, stored, HEAD, box.cols, 1, -1};
}

static int lowest_free_descriptors(void) {
    int fds[16], sum = 0;
    for (int i = 0; i < 16; i++) sum += fds[i] = open(folder, O_RDONLY);
    for (int i = 0; i < 16; i++) close(fds[i]);
    return sum;
}

static npar_result attempt(trial *t) {
    npar_store stores[FILES];
    npar_checksum checksums[FILES];
    npar_stored stored[FILES + PARTS];
    npar_rect sources[PARTS], targets[PARTS];
    npar_file files[PARTS];
    npar_slot slots[PARTS];
    npar_patch patches[PARTS];
    npar_destination destinations[PARTS];
    char *places[FILES];
    for (int i = 0; i < FILES; i++) {
        stores[i] = (npar_store){.kind = NPAR_IN_FILE, .size = FRAME + data_size(i), .gap = t->gap};
        checksums[i] = (npar_checksum){i, HEAD, data_size(i), data_crc(i)};
        stored[i] = (npar_stored){i, HEAD, NPAR_RAW8, i};
        places[i] = paths[i];
    }
    int written = t->kind == NPAR_WRITE ? t->writes : 0;
    for (int i = 0; i < t->reads; i++) sources[i] = rect_of(t->from + i, t->from + i);
    for (int i = 0; i < t->writes; i++) {
        stored[FILES + i] = (npar_stored){i, HEAD, NPAR_RAW8, -1};
        targets[i] = rect_of(t->to + i, written ? FILES + i : t->to + i);
        files[i] = (npar_file){FRAME, 1, 1};
        slots[i] = (npar_slot){FILES + i, data_size(t->to + i), HEAD};
        patches[i] = (npar_patch){i, HEAD};
        destinations[i] = (npar_destination){paths[t->to + i], frame};
    }
    npar_job job = {.kind = t->kind,
                    .sizes = {256, 256, t->open_files},
                    .stores = {stores, FILES},
                    .checksums = {checksums, FILES},
                    .tensors = {&(npar_tensor){ROWS, COLS}, 1},
                    .stored = {stored, FILES + written},
                    .sources = {sources, t->reads},
                    .targets = {targets, t->writes},
                    .files = {files, written},
                    .slots = {slots, written},
                    .patches = {patches, written}};
    npar_finding finding = {0};
    npar_run run = {.places = places,
                    .destinations = destinations,
                    .host = {.context = t, .poll = on_poll},
                    .threads = t->threads,
                    .window = 128,
                    .open_reads = 2,
                    .flush = t->flush,
                    .uncached = t->flush,
                    .findings = &finding};
    int descriptors = lowest_free_descriptors();
    t->finished = 0;
    npar_plan plan;
    npar_result result = npar_plan_make(&plan, &job);
    if (!result.code) result = npar_plan_run(&plan, &run);
    npar_plan_free(&plan);
    t->bytes_read = run.bytes_read;
    t->differences = finding.value;
    assert(lowest_free_descriptors() == descriptors);
    assert(result.code || t->finished == written);
    return result;
}

static const trial cut = {NPAR_WRITE, SOURCE, 1, 0, PARTS, .threads = 3, .open_files = PARTS, .gap = 64};
static const trial join = {NPAR_WRITE, 0, PARTS, JOINED, 1, .threads = 3, .open_files = 1, .gap = 64};
static const trial compare = {NPAR_COMPARE, 0, PARTS, SOURCE, 1, .threads = 3, .open_files = 1, .gap = 64};

static npar_call failing;
static atomic_int countdown, calls[NPAR_CALL_COUNT];
static bool lasting;

static int fail_nth(npar_call call, size_t *size) {
    (void)size;
    if (call != failing) return 0;
    int left = --countdown;
    return left == 0 || (lasting && left < 0) ? EIO : 0;
}

static bool expected_failure(npar_result result) {
    if (failing == NPAR_CALL_THREAD) return result.code == NPAR_DONE;
    if (failing == NPAR_CALL_ALLOCATE) return result.code == NPAR_NO_MEMORY;
    if (failing == NPAR_CALL_OPEN || failing == NPAR_CALL_READ)
        return result.code == NPAR_READ_FAILED && result.error == EIO;
    /* Closing a source cannot lose anything. */
    return (result.code == NPAR_WRITE_FAILED && result.error == EIO) ||
           (failing == NPAR_CALL_CLOSE && !result.code);
}

static void test_every_call_failing(trial t) {
    npar_sys_fault = fail_nth;
    for (failing = 0; failing < NPAR_CALL_COUNT; failing++) {
        /* Flushes are slow, and matter only to the calls around them. */
        t.flush = failing == NPAR_CALL_FLUSH || failing == NPAR_CALL_THREAD || failing == NPAR_CALL_CLOSE;
        for (int n = 1;; n++) {
            countdown = n;
            lasting = n % 2;
            npar_result result = attempt(&t);
            if (countdown > 0) {
                assert(!result.code && !t.differences && (n > 1 || t.kind != NPAR_WRITE));
                break;
            }
            assert(expected_failure(result));
        }
    }
    npar_sys_fault = NULL;
}

static int interrupt_and_shorten(npar_call call, size_t *size) {
    if (call == NPAR_CALL_ALLOCATE || call == NPAR_CALL_THREAD) return 0;
    if (*size > 7) *size = 7;
    return calls[call]++ % 3 ? 0 : EINTR;
}

static void test_interruptions_and_short_transfers(trial t) {
    npar_sys_fault = interrupt_and_shorten;
    t.flush = true;
    assert(!attempt(&t).code && !t.differences);
    npar_sys_fault = NULL;
}

static void test_each_source_byte_is_read_once(void) {
    trial t = cut;
    assert(!attempt(&t).code && t.bytes_read == WHOLE);
    t = join;
    assert(!attempt(&t).code && t.bytes_read == WHOLE);
}

static int delay_reads(npar_call call, size_t *size) {
    (void)size;
    if (call == NPAR_CALL_READ && ++calls[call]) nanosleep(&(struct timespec){0, 1000000}, NULL);
    return 0;
}

static void test_slow_reads_are_merged(void) {
    trial t = cut;
    t.threads = t.open_files = 1;
    t.gap = 0;
    npar_sys_fault = delay_reads;
    calls[NPAR_CALL_READ] = 0;
    assert(!attempt(&t).code && calls[NPAR_CALL_READ] < PARTS * ROWS * 3 / 4);
    npar_sys_fault = NULL;
}

static void test_damaged_sources(void) {
    trial t = cut;
    assert(!truncate(paths[SOURCE], WHOLE / 2));
    npar_result result = attempt(&t);
    assert(result.code == NPAR_READ_SHORT && result.index == SOURCE);
    for (int file = 0; file < FILES; file++) put_file(file);

    contents[2][HEAD + 100] ^= 1;
    put_file(2);
    contents[2][HEAD + 100] ^= 1;
    t = compare;
    result = attempt(&t);
    assert(result.code == NPAR_BAD_CHECKSUM && result.index == 2);
    put_file(2);
}

int main(void) {
    make_files();
    test_each_source_byte_is_read_once();
    trial in_turns = cut; /* too few descriptors to cut in one pass, and reads line by line */
    in_turns.open_files = 1;
    in_turns.gap = 0;
    const trial trials[] = {cut, in_turns, join, compare};
    for (size_t i = 0; i < sizeof trials / sizeof *trials; i++) {
        test_every_call_failing(trials[i]);
        test_interruptions_and_short_transfers(trials[i]);
    }
    test_slow_reads_are_merged();
    test_damaged_sources();
    for (int file = 0; file < FILES; file++) assert(file_is_right(file) && !unlink(paths[file]));
    return rmdir(folder);
}
