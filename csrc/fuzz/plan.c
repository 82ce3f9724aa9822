/* libFuzzer target for the planner: `make -C csrc fuzz`. The input describes a plausible job and then
 * overwrites cells of its tables. A job that the planner accepts is run, and must stay within its stores
 * and buffers, write each file whole, and put in it what a search of the sources finds. */
#undef NDEBUG
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "core/run.h"

enum { TENSORS = 2, STORES = 2, SOURCES = 8, FILES = 4, SLOTS = 3 * FILES, ROOM = 1 << 16 };

static struct {
    npar_sizes sizes;
    npar_store stores[STORES];
    npar_checksum checksum;
    npar_tensor tensors[TENSORS];
    npar_stored stored[SOURCES + SLOTS];
    npar_factors factors;
    npar_rect sources[SOURCES], targets[2 * SLOTS];
    npar_file files[FILES];
    npar_slot slots[SLOTS];
    npar_patch patches[SLOTS];
} t;

static const uint8_t *input, *input_end;
static char frame[ROOM], outputs[FILES][ROOM];
static int64_t written[FILES], closed[FILES];

static int64_t draw(int64_t below) { return input < input_end ? *input++ % below : 0; }

static int64_t draw_any(void) {
    int64_t small = draw(256) - 8;
    return draw(4) ? small : (int64_t)((uint64_t)small << draw(64));
}

static npar_box draw_box(npar_tensor tensor) {
    int64_t row = draw(tensor.rows), col = draw(tensor.cols);
    return (npar_box){row, col, tensor.rows - row - draw(tensor.rows - row),
                      tensor.cols - col - draw(tensor.cols - col)};
}

static void draw_sources(int64_t dtype) {
    int64_t size = npar_dtype_size((npar_dtype)dtype);
    for (int64_t i = 0; i < SOURCES; i++) {
        npar_box box = draw_box(t.tensors[i % TENSORS]);
        int64_t step = size * ((1 + draw(3)) % 3), gap = draw(256), start = draw(256);
        bool transposed = draw(2);
        t.stored[i] = (npar_stored){draw(STORES), start, dtype, -1};
        t.sources[i] = (npar_rect){i % TENSORS,
                                   box,
                                   i,
                                   start,
                                   transposed ? step : box.cols * step + gap,
                                   transposed ? box.rows * step + gap : step,
                                   -1};
    }
    t.factors = (npar_factors){0, 64, 4, 1 + draw(4), 1 + draw(4), 0, 0};
}

/* Each slot holds a box of a tensor, as one rect or as two side by side. */
static void draw_files(npar_job *job, int64_t dtype) {
    int64_t size = npar_dtype_size((npar_dtype)dtype);
    for (int64_t file = 0; file < FILES; file++) {
        int64_t slots = draw(SLOTS / FILES + 1), position = draw(9), data = 0;
        for (int64_t n = 0; n < slots; n++, position += 4 + draw(9)) {
            int64_t slot = job->slots.count++, stored = SOURCES + slot, tensor = draw(TENSORS);
            npar_box box = draw_box(t.tensors[tensor]);
            t.stored[stored] = (npar_stored){job->kind == NPAR_WRITE ? file : 0, position + data, dtype, -1};
            t.slots[slot] = (npar_slot){stored, npar_box_area(box) * size, position};
            t.patches[slot] = (npar_patch){slot, position};
            npar_rect right = {tensor, box, stored, position + data, box.cols * size, size, -1}, left = right;
            left.box.cols = draw(box.cols);
            right.box = (npar_box){box.row, box.col + left.box.cols, box.rows, box.cols - left.box.cols};
            right.start += left.box.cols * size;
            t.targets[job->targets.count++] = right;
            if (left.box.cols) t.targets[job->targets.count++] = left;
            data += t.slots[slot].size;
        }
        t.files[file] = (npar_file){position, slots, slots};
    }
    if (job->kind != NPAR_WRITE) job->slots.count = job->files.count = 0;
    job->patches.count = job->slots.count;
}

static char byte_at(int64_t store, int64_t offset) {
    return (char)(offset * 31 + offset / 251 + store * 101);
}

static bool read_store(void *context, int64_t store, int64_t offset, char *data, int64_t size) {
    (void)context;
    assert(offset >= 0 && size > 0 && offset + size <= t.stores[store].size);
    for (int64_t i = 0; i < size; i++) data[i] = byte_at(store, offset + i);
    return true;
}

static bool write_file(void *context, int64_t file, const char *data, int64_t size, bool last) {
    (void)context;
    assert(!closed[file] && written[file] + size <= ROOM);
    memcpy(outputs[file] + written[file], data, (size_t)size);
    written[file] += size;
    closed[file] = last;
    return true;
}

static bool carry_on(void *context, int64_t done, const int64_t *finished, int64_t count) {
    (void)context, (void)done, (void)finished, (void)count;
    return true;
}

static void check_element(const npar_job *job, const npar_rect *to, npar_box element) {
    const npar_rect *from = t.sources;
    for (npar_box common; from->tensor != to->tensor || !npar_box_intersect(from->box, element, &common);)
        assert(++from < t.sources + SOURCES);
    if (from->factors >= 0 || npar_rect_dtype(job, from) != npar_rect_dtype(job, to)) return;
    npar_grid source = npar_rect_grid(job, from, element), target = npar_rect_grid(job, to, element);
    for (int64_t i = 0; i < source.size; i++)
        assert(outputs[t.stored[to->stored].store][target.start + i] ==
               byte_at(t.stored[from->stored].store, source.start + i));
}

static void run_and_check(const npar_plan *plan) {
    const npar_job *job = plan->job;
    npar_destination destinations[FILES];
    for (int64_t i = 0; i < FILES; i++) {
        destinations[i] = (npar_destination){NULL, frame};
        written[i] = closed[i] = 0;
    }
    npar_finding findings[TENSORS] = {0};
    npar_run run = {.destinations = destinations,
                    .host = {NULL, read_store, write_file, carry_on},
                    .threads = 1,
                    .window = 16 + draw(256),
                    .open_reads = 1,
                    .findings = findings};
    npar_code code = npar_plan_run(plan, &run).code;
    assert(code == NPAR_DONE || code == NPAR_BAD_CHECKSUM);
    if (code || job->kind != NPAR_WRITE) return;
    for (int64_t i = 0; i < FILES; i++)
        assert(closed[i] && written[i] == plan->extents[i].end - plan->extents[i].start);
    for (const npar_rect *to = t.targets; to < t.targets + job->targets.count; to++)
        for (int64_t i = 0; to->tensor >= 0 && i < npar_box_area(to->box); i++)
            check_element(job, to,
                          (npar_box){to->box.row + i / to->box.cols, to->box.col + i % to->box.cols, 1, 1});
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input = data;
    input_end = data + size;
    memset(&t, 0, sizeof t);
    npar_job job = {.kind = (npar_job_kind)((NPAR_WRITE + draw(NPAR_JOB_KINDS)) % NPAR_JOB_KINDS),
                    .stores = {t.stores, STORES},
                    .checksums = {&t.checksum, 1},
                    .tensors = {t.tensors, TENSORS},
                    .stored = {t.stored, SOURCES + SLOTS},
                    .factors = {&t.factors, 1},
                    .sources = {t.sources, SOURCES},
                    .targets = {t.targets, 0},
                    .files = {t.files, FILES},
                    .slots = {t.slots, 0},
                    .patches = {t.patches, 0}};
    t.sizes = (npar_sizes){16 + draw(256), 272, 1 + draw(FILES)};
    t.checksum = (npar_checksum){0, draw(256), draw(256), 0};
    for (int i = 0; i < STORES; i++)
        t.stores[i] = (npar_store){.kind = NPAR_IN_HOST, .size = ROOM, .gap = draw(256)};
    for (int i = 0; i < TENSORS; i++) t.tensors[i] = (npar_tensor){1 + draw(12), 1 + draw(12)};
    int64_t dtype = draw(NPAR_DTYPE_COUNT);
    draw_sources(dtype);
    draw_files(&job, dtype);
    for (int64_t n = draw(4); n; n--) {
        size_t cell = (size_t)(draw(256) * 256 + draw(256)) % (sizeof t / sizeof(int64_t));
        memcpy((char *)&t + cell * sizeof(int64_t), &(int64_t){draw_any()}, sizeof(int64_t));
    }
    job.sizes = t.sizes;

    npar_plan plan;
    bool runnable = !npar_plan_make(&plan, &job).code && plan.bytes <= ROOM && plan.buffer <= 4 * ROOM;
    for (int i = 0; i < STORES; i++) runnable &= t.stores[i].kind == NPAR_IN_HOST && t.stores[i].size <= ROOM;
    if (runnable) run_and_check(&plan);
    npar_plan_free(&plan);
    return 0;
}
