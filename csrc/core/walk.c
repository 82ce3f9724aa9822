#include "core/walk.h"

#include <stdatomic.h>

#include "core/kernels.h"
#include "core/matrix.h"
#include "core/threads.h"

enum {
    CHUNK_BYTES = 4 << 20,   /* read and written */
    SHARE_BYTES = 96 << 10,  /* the least of those that is worth handing to another thread */
    STREAM_BYTES = 16 << 20, /* a destination this large would only push other data out of the cache */
    CHUNKS_PER_POLL = 64,
    TRANSPOSED_ROW_GRAIN = 256, /* so that chunks do not share the source's cache lines */
    COL_GRAIN = 1024,
    COMPARED_BYTES = 16384,
    COMPARED_ROWS = 64,
};

/* ---- Bringing a pair to a stack of matrices ---- */

typedef struct {
    int64_t extent, dst_stride, src_stride;
} axis;

/* Drops unit axes, makes the destination's strides positive, and sorts by them, largest first. */
static int sorted_axes(npar_pair *pair, axis *axes) {
    int rank = 0;
    for (int i = 0; i < pair->dst.rank; i++) {
        axis next = {pair->dst.shape[i], pair->dst.strides[i], pair->src.strides[i]};
        if (next.extent == 1) continue;
        if (next.dst_stride < 0) {
            pair->dst.data += (next.extent - 1) * next.dst_stride;
            pair->src.data += (next.extent - 1) * next.src_stride;
            next = (axis){next.extent, -next.dst_stride, -next.src_stride};
        }
        int at = rank++;
        for (; at > 0 && axes[at - 1].dst_stride < next.dst_stride; at--) axes[at] = axes[at - 1];
        axes[at] = next;
    }
    return rank;
}

static int merge_axes(axis *axes, int rank) {
    int kept = 0;
    for (int i = 0; i < rank; i++) {
        axis next = axes[i];
        if (kept > 0 && axes[kept - 1].dst_stride == next.extent * next.dst_stride &&
            axes[kept - 1].src_stride == next.extent * next.src_stride)
            next.extent *= axes[--kept].extent;
        axes[kept++] = next;
    }
    return kept;
}

/* The columns are the destination's densest axis. If the source is denser along another, that one becomes
 * the rows, and the matrix kernel transposes. */
static void choose_rows(axis *axes, int rank) {
    int densest = rank - 1;
    for (int i = 0; i < rank - 1; i++)
        if (axes[i].src_stride != 0 && llabs(axes[i].src_stride) < llabs(axes[densest].src_stride))
            densest = i;
    for (int i = densest; i < rank - 2; i++) {
        axis moved = axes[i];
        axes[i] = axes[i + 1];
        axes[i + 1] = moved;
    }
}

/* Leaves a pair that is not empty with at least two axes, the last two being those of its matrices. */
static void simplify(npar_pair *pair) {
    axis axes[NPAR_MAX_RANK + 1];
    int rank = merge_axes(axes, sorted_axes(pair, axes)), missing = rank < 2 ? 2 - rank : 0;
    choose_rows(axes, rank);
    pair->dst.rank = pair->src.rank = rank + missing;
    for (int i = 0; i < rank + missing; i++) {
        axis next = i < missing ? (axis){1, 0, 0} : axes[i - missing];
        pair->dst.shape[i] = pair->src.shape[i] = next.extent;
        pair->dst.strides[i] = next.dst_stride;
        pair->src.strides[i] = next.src_stride;
    }
}

static npar_matrix matrix_at(const npar_view *view, int64_t offset) {
    return (npar_matrix){view->data + offset, view->strides[view->rank - 2], view->strides[view->rank - 1],
                         view->dtype};
}

/* ---- Sharing the matrices out ---- */

/* Part of one matrix of a pair, with its distance from the start of each view. */
typedef struct {
    const npar_pair *pair;
    int64_t dst_offset, src_offset, rows, cols;
} patch;

/* Chunk i is the i-th part of every pair, so a tensor that is cut many ways is still passed over once. Each
 * worker starts on a range of chunks of its own, since two threads that fault in one huge page both clear
 * it, and then helps with the others'. */
typedef struct walk {
    uint64_t (*visit)(struct walk *self, patch part); /* the results are summed */
    npar_pair *pairs;
    int64_t pair_count, chunks;
    int workers;
    bool stream;
    npar_poll poll;
    atomic_bool stopped;
    _Atomic uint64_t sum;
    _Atomic int64_t *cursors;
} walk;

/* Where the `part`-th of `parts` nearly equal parts of `total` starts, on a multiple of `grain`. */
static int64_t boundary(int64_t total, int64_t part, int64_t parts, int64_t grain) {
    if (part == 0 || part == parts) return part == 0 ? 0 : total;
    return (int64_t)((__int128)total * part / parts) / grain * grain;
}

static uint64_t visit_rows(walk *self, const npar_pair *pair, int64_t row, int64_t end, int64_t col,
                           int64_t cols) {
    const npar_view *dst = &pair->dst, *src = &pair->src;
    int col_axis = dst->rank - 1, row_axis = col_axis - 1;
    uint64_t sum = 0;
    while (row < end && cols > 0) {
        int64_t rows = npar_min(end - row, dst->shape[row_axis] - row % dst->shape[row_axis]);
        patch part = {pair, col * dst->strides[col_axis], col * src->strides[col_axis], rows, cols};
        for (int64_t i = row_axis, rest = row; rest > 0; rest /= dst->shape[i--]) {
            part.dst_offset += rest % dst->shape[i] * dst->strides[i];
            part.src_offset += rest % dst->shape[i] * src->strides[i];
        }
        sum += self->visit(self, part);
        row += rows;
    }
    return sum;
}

static uint64_t visit_chunk(walk *self, const npar_pair *pair, int64_t chunk) {
    int64_t count = npar_view_count(&pair->src), chunks = self->chunks;
    if (count == 0) return 0;
    int64_t cols = pair->src.shape[pair->src.rank - 1], rows = count / cols;
    int64_t grain = npar_is_column_major(matrix_at(&pair->src, 0)) ? TRANSPOSED_ROW_GRAIN : 1;
    if (rows < grain * chunks && cols >= COL_GRAIN * chunks) {
        int64_t col = boundary(cols, chunk, chunks, COL_GRAIN);
        return visit_rows(self, pair, 0, rows, col, boundary(cols, chunk + 1, chunks, COL_GRAIN) - col);
    }
    return visit_rows(self, pair, boundary(rows, chunk, chunks, grain),
                      boundary(rows, chunk + 1, chunks, grain), 0, cols);
}

static void work(void *arg, int worker) {
    walk *self = arg;
    uint64_t sum = 0;
    int64_t done = 0;
    for (int turn = 0; turn < self->workers; turn++) {
        int owner = (worker + turn) % self->workers;
        int64_t end = boundary(self->chunks, owner + 1, self->workers, 1);
        for (int64_t chunk; !self->stopped && (chunk = self->cursors[owner]++) < end;) {
            for (int64_t i = 0; i < self->pair_count; i++) sum += visit_chunk(self, &self->pairs[i], chunk);
            bool due = worker == 0 && self->poll.keep_going && ++done % CHUNKS_PER_POLL == 0;
            if (due && !self->poll.keep_going(self->poll.arg)) self->stopped = true;
        }
    }
    self->sum += sum;
}

/* For one chunk, where sharing out would take as long as a small copy does. */
static uint64_t run_alone(walk *self) {
    uint64_t sum = 0;
    for (int64_t i = 0; i < self->pair_count; i++) {
        npar_pair *pair = &self->pairs[i];
        if (npar_view_count(&pair->src) == 0) continue;
        simplify(pair);
        patch whole = {pair, 0, 0, pair->src.shape[0], pair->src.shape[1]};
        sum += pair->src.rank == 2 ? self->visit(self, whole) : visit_chunk(self, pair, 0);
    }
    return sum;
}

static uint64_t run(walk *self, int64_t bytes) {
    self->workers = bytes < 2 * SHARE_BYTES ? 1 : (int)npar_min(bytes / SHARE_BYTES, npar_thread_count());
    self->chunks = self->workers * (1 + bytes / CHUNK_BYTES / self->workers);
    if (self->chunks == 1) return run_alone(self);
    for (int64_t i = 0; i < self->pair_count; i++)
        if (npar_view_count(&self->pairs[i].src) > 0) simplify(&self->pairs[i]);
    _Atomic int64_t cursors[NPAR_MAX_THREADS];
    self->cursors = cursors;
    for (int i = 0; i < self->workers; i++)
        atomic_init(&cursors[i], boundary(self->chunks, i, self->workers, 1));
    npar_run_threads(self->workers, work, self);
    self->cursors = NULL;
    return self->sum;
}

/* ---- The three walks ---- */

static uint64_t copy_patch(walk *self, patch part) {
    npar_matrix dst = matrix_at(&part.pair->dst, part.dst_offset);
    npar_matrix src = matrix_at(&part.pair->src, part.src_offset);
    npar_matrix_copy(&dst, &src, part.rows, part.cols, self->stream);
    return 0;
}

void npar_walk_copy(npar_pair *pairs, int64_t count, npar_poll poll) {
    int64_t read = 0, written = 0;
    for (int64_t i = 0; i < count; i++) {
        read += npar_view_bytes(&pairs[i].src);
        written += npar_view_bytes(&pairs[i].dst);
    }
    walk self = {.visit = copy_patch, .pairs = pairs, .pair_count = count, .poll = poll};
    self.stream = written >= STREAM_BYTES;
    run(&self, read + written);
}

/* The part of `view` at `offset` as dense rows: where it lies if it can be, or else gathered in `tile`. */
static npar_matrix with_dense_rows(const npar_view *view, int64_t offset, int64_t rows, int64_t cols,
                                   char *tile) {
    npar_matrix part = matrix_at(view, offset);
    int64_t size = npar_dtype_size(view->dtype);
    if (part.col_stride == size) return part;
    npar_matrix gathered = {tile, cols * size, size, view->dtype};
    npar_matrix_copy(&gathered, &part, rows, cols, false);
    return gathered;
}

static uint64_t compare_patch(walk *self, patch part) {
    char tiles[2][COMPARED_BYTES];
    const npar_view *a = &part.pair->dst, *b = &part.pair->src;
    npar_matrix whole_a = matrix_at(a, 0), whole_b = matrix_at(b, 0);
    int64_t size = npar_dtype_size(a->dtype), tile_rows = npar_min(part.rows, COMPARED_ROWS);
    bool dense = whole_a.col_stride == size && whole_b.col_stride == size;
    int64_t tile_cols = dense ? part.cols : COMPARED_BYTES / size / tile_rows;
    for (int64_t row = 0; row < part.rows; row += tile_rows) {
        for (int64_t col = 0; col < part.cols; col += tile_cols) {
            int64_t rows = npar_min(tile_rows, part.rows - row), cols = npar_min(tile_cols, part.cols - col);
            int64_t at_a = part.dst_offset + row * whole_a.row_stride + col * whole_a.col_stride;
            int64_t at_b = part.src_offset + row * whole_b.row_stride + col * whole_b.col_stride;
            npar_matrix x = with_dense_rows(a, at_a, rows, cols, tiles[0]);
            npar_matrix y = with_dense_rows(b, at_b, rows, cols, tiles[1]);
            for (int64_t i = 0; i < rows; i++) {
                if (memcmp(x.data + i * x.row_stride, y.data + i * y.row_stride, (size_t)(cols * size)) !=
                    0) {
                    self->stopped = true;
                    return 1;
                }
            }
        }
    }
    return 0;
}

bool npar_walk_equal(npar_pair *pair, npar_poll poll) {
    walk self = {.visit = compare_patch, .pairs = pair, .pair_count = 1, .poll = poll};
    return run(&self, 2 * npar_view_bytes(&pair->src)) == 0;
}

/* The destination stands for the full tensor. It has no memory, and its strides count positions. */
typedef struct {
    walk base;
    int64_t first;
} fingerprint_walk;

static uint64_t fingerprint_patch(walk *self, patch part) {
    const npar_view *positions = &part.pair->dst;
    npar_matrix src = matrix_at(&part.pair->src, part.src_offset);
    uint64_t first = (uint64_t)(((fingerprint_walk *)self)->first + part.dst_offset);
    uint64_t pitch = (uint64_t)positions->strides[positions->rank - 2];
    uint64_t step = (uint64_t)positions->strides[positions->rank - 1];
    if (step == 1) return npar_matrix_fingerprint(&src, part.rows, part.cols, first, pitch);

    /* The box is one element wide, so each of these rows is a column of the full tensor. */
    uint64_t sum = 0;
    for (int64_t row = 0; row < part.rows; row++) {
        npar_matrix column = {src.data + row * src.row_stride, src.col_stride, npar_dtype_size(src.dtype),
                              src.dtype};
        sum += npar_matrix_fingerprint(&column, part.cols, 1, first + (uint64_t)row * pitch, step);
    }
    return sum;
}

uint64_t npar_walk_fingerprint(const npar_view *box, const int64_t *offset, const int64_t *shape,
                               npar_poll poll) {
    npar_pair pair;
    npar_view_assign(&pair.dst, box);
    npar_view_assign(&pair.src, box);
    fingerprint_walk self = {{.visit = fingerprint_patch, .pairs = &pair, .pair_count = 1, .poll = poll}, 0};
    for (int64_t i = box->rank - 1, stride = 1; i >= 0; stride *= shape[i--]) {
        pair.dst.strides[i] = stride;
        self.first += offset[i] * stride;
    }
    return run(&self.base, npar_view_bytes(box));
}
