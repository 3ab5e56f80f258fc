// Reads a slice inside the formula that uses it, so that the slice is never stored.
//
// - A slice is made of runs of neighbours. Its offset, length and strides are multiples of LANES.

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

// Reads channels-last images as rows of one plane after another, as flattening does.
ELEMENTWISE Floats read_planes(int i, const T* source, int channels, int pixels) {
  Cell at = cell_at(i * LANES, channels, pixels, 1);  // Its row is the channel, and its column the pixel.
  Floats floats;
  FOR_EACH(lane, LANES) {
    floats.at[lane] = widened(source[(at.image * pixels + at.column) * channels + at.row]);
    if (++at.column == pixels) at.column = 0, ++at.row;
  }
  return floats;
}
