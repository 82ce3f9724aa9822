/* Boxes of a matrix, and the byte positions of their elements. */
#ifndef NPAR_GRID_H
#define NPAR_GRID_H

#include <stdbool.h>
#include <stdint.h>

static inline int64_t npar_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t npar_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t npar_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int npar_order(int64_t a, int64_t b) { return (a > b) - (a < b); }

typedef struct {
    int64_t row, col, rows, cols;
} npar_box;

static inline int64_t npar_box_area(npar_box box) { return box.rows * box.cols; }

/* False if the boxes share no element. */
bool npar_box_intersect(npar_box a, npar_box b, npar_box *common);
/* Stores the parts of `box` outside `hole`, which lies within it, and returns how many there are. */
int npar_box_subtract(npar_box box, npar_box hole, npar_box rest[4]);

/* A box whose first element is at `start`. Everything but the box is in bytes. */
typedef struct {
    npar_box box;
    int64_t start, row_stride, col_stride, size;
} npar_grid;

static inline npar_grid npar_grid_narrow(npar_grid grid, npar_box box) {
    grid.start += (box.row - grid.box.row) * grid.row_stride + (box.col - grid.box.col) * grid.col_stride;
    grid.box = box;
    return grid;
}

/* The rest is for grids with no negative stride. */

static inline int64_t npar_grid_end(npar_grid grid) {
    return grid.start + (grid.box.rows - 1) * grid.row_stride + (grid.box.cols - 1) * grid.col_stride +
           grid.size;
}

/* A grid seen as `count` lines, `stride` apart, of `length` elements that are `step` apart. Lines run
 * along the axis with the smaller stride, and each covers `span` bytes. */
typedef struct {
    int64_t count, stride, length, step, span;
    bool columns; /* whether the lines are columns of the box */
} npar_lines;

npar_lines npar_grid_lines(npar_grid grid);
/* The box of `length` elements from `element` on, in each of `count` lines from `line` on. */
npar_box npar_lines_box(npar_grid grid, npar_lines lines, int64_t line, int64_t count, int64_t element,
                        int64_t length);

/* Whether each element ends before the next begins, line after line. */
static inline bool npar_lines_ordered(npar_lines lines, int64_t size) {
    return lines.step >= size && lines.stride >= lines.span;
}

/* Stores the boxes of the elements of an ordered grid that start in [low, high), and returns how many. */
int npar_grid_clip(npar_grid grid, int64_t low, int64_t high, npar_box boxes[3]);

#endif
