// Reads a slice inside the formula that uses it, so that the slice is never stored.
//
// - The slice is made of runs of neighbours. Its offset, length and strides are multiples of LANES.

#include "common.cuh"

typedef Pack<float, LANES> Floats;

// Runs of `length` elements: `rows` of them `row_stride` apart, and such blocks `block_stride` apart.
struct Runs {
  int offset, length, rows, row_stride, block_stride;
};

ELEMENTWISE Floats read_slice(int i, const float* source, Runs runs) {
  const int run = i * LANES / runs.length, column = i * LANES % runs.length;
  const int start = run / runs.rows * runs.block_stride + run % runs.rows * runs.row_stride;
  return load<LANES>(source, runs.offset + start + column);
}
