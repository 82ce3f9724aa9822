#include "core/grid.h"

bool npar_box_intersect(npar_box a, npar_box b, npar_box *common) {
    common->row = npar_max(a.row, b.row);
    common->col = npar_max(a.col, b.col);
    common->rows = npar_min(a.row + a.rows, b.row + b.rows) - common->row;
    common->cols = npar_min(a.col + a.cols, b.col + b.cols) - common->col;
    return common->rows > 0 && common->cols > 0;
}

int npar_box_subtract(npar_box box, npar_box hole, npar_box rest[4]) {
    int64_t below = hole.row + hole.rows, right = hole.col + hole.cols;
    const npar_box sides[] = {
        {box.row, box.col, hole.row - box.row, box.cols},
        {hole.row, box.col, hole.rows, hole.col - box.col},
        {hole.row, right, hole.rows, box.col + box.cols - right},
        {below, box.col, box.row + box.rows - below, box.cols},
    };
    int count = 0;
    for (int i = 0; i < 4; i++)
        if (npar_box_area(sides[i])) rest[count++] = sides[i];
    return count;
}

npar_lines npar_grid_lines(npar_grid grid) {
    npar_box box = grid.box;
    bool columns = grid.row_stride < grid.col_stride;
    /* A single row or column is one line if it is contiguous, and otherwise a line per element. */
    if (box.rows == 1) columns = grid.col_stride != grid.size;
    if (box.cols == 1) columns = grid.row_stride == grid.size;
    npar_lines lines = columns ? (npar_lines){box.cols, grid.col_stride, box.rows, grid.row_stride, 0, true}
                               : (npar_lines){box.rows, grid.row_stride, box.cols, grid.col_stride, 0, false};
    if (lines.length == 1) lines.step = grid.size;
    lines.span = (lines.length - 1) * lines.step + grid.size;
    if (lines.count == 1) lines.stride = lines.span;
    return lines;
}

npar_box npar_lines_box(npar_grid grid, npar_lines lines, int64_t line, int64_t count, int64_t element,
                        int64_t length) {
    if (lines.columns) return (npar_box){grid.box.row + element, grid.box.col + line, length, count};
    return (npar_box){grid.box.row + line, grid.box.col + element, count, length};
}

/* How many elements start less than `distance` bytes after the first. */
static int64_t elements_before(npar_lines lines, int64_t distance) {
    if (distance <= 0) return 0;
    int64_t line = distance / lines.stride;
    if (line >= lines.count) return lines.count * lines.length;
    return line * lines.length + npar_min(npar_ceil_div(distance % lines.stride, lines.step), lines.length);
}

int npar_grid_clip(npar_grid grid, int64_t low, int64_t high, npar_box boxes[3]) {
    npar_lines lines = npar_grid_lines(grid);
    int64_t next = elements_before(lines, low - grid.start), stop = elements_before(lines, high - grid.start);
    int count = 0;
    while (next < stop) {
        int64_t element = next % lines.length;
        int64_t length = npar_min(lines.length - element, stop - next);
        int64_t whole = length == lines.length ? (stop - next) / length : 1;
        boxes[count++] = npar_lines_box(grid, lines, next / lines.length, whole, element, length);
        next += whole * length;
    }
    return count;
}
