// Winograd's transforms, on either side of a stack of matrix products. See dlcore/ir/winograd.py.
//
// - Python prints `transform`, from a square of side FROM to one of side TO, both listed row by row.
// - Transformed squares lie as planes, one for each of their elements. A plane is a matrix of `count`
//   elements: (tile, channel) for images, and (filter, channel) for filters.
// - A thread owns one channel of one square, so a warp reads and writes neighbours on both sides.

#include "common.cuh"

constexpr int TAPS = 9, READ = FROM * FROM, MADE = TO * TO;

// One axis of an image, cut into a `number` of tiles that start `step` apart, from `pad` before its edge.
struct Tiles {
  int size, number, step, pad;
};

// Where a cell of a tile lies in its image, or a negative number if that is outside.
__device__ inline int pixel_of(Cell tile, Tiles rows, Tiles columns, int down, int across) {
  const int row = tile.row * rows.step - rows.pad + down;
  const int column = tile.column * columns.step - columns.pad + across;
  const bool is_inside = row >= 0 && row < rows.size && column >= 0 && column < columns.size;
  return is_inside ? row * columns.size + column : -1;
}

__device__ inline int start_of(Cell tile, int first_image, Tiles rows, Tiles columns, int channels) {
  return (first_image + tile.image) * rows.size * columns.size * channels + tile.channel;
}

ELEMENTWISE void cut_tiles(int i, const float* images, int first_image, Tiles rows, Tiles columns,
                           int channels, int count, float* planes) {
  const Cell tile = cell_at(i, rows.number, columns.number, channels);
  const int start = start_of(tile, first_image, rows, columns, channels);
  float cells[READ], transformed[MADE];
  FOR_EACH(k, READ) {
    const int pixel = pixel_of(tile, rows, columns, k / FROM, k % FROM);
    cells[k] = pixel < 0 ? 0.0f : images[start + pixel * channels];
  }
  transform(cells, transformed);
  FOR_EACH(k, MADE) planes[k * count + i] = transformed[k];
}

ELEMENTWISE void join_tiles(int i, const float* planes, int first_image, Tiles rows, Tiles columns,
                            int channels, int count, float* images) {
  const Cell tile = cell_at(i, rows.number, columns.number, channels);
  const int start = start_of(tile, first_image, rows, columns, channels);
  float products[READ], cells[MADE];
  FOR_EACH(k, READ) products[k] = planes[k * count + i];
  transform(products, cells);
  FOR_EACH(k, MADE) {
    const int pixel = pixel_of(tile, rows, columns, k / TO, k % TO);
    if (pixel >= 0) images[start + pixel * channels] = cells[k];
  }
}

__device__ inline int weight_at(int i, int tap, int channels) {
  return (i / channels * TAPS + tap) * channels + i % channels;
}

// The input's gradient is a convolution with each filter turned by half a circle.
ELEMENTWISE void spread_filters(int i, const float* weights, int channels, int count, int is_turned,
                                float* planes) {
  float taps[READ], transformed[MADE];
  FOR_EACH(k, READ) taps[k] = weights[weight_at(i, is_turned ? TAPS - 1 - k : k, channels)];
  transform(taps, transformed);
  FOR_EACH(k, MADE) planes[k * count + i] = transformed[k];
}

// Each plane comes in `parts`, still to be added.
ELEMENTWISE void collect_filters(int i, const float* planes, int channels, int count, int parts,
                                 float* weights) {
  float sums[READ] = {}, taps[MADE];
  ROLLED for (int part = 0; part < parts; ++part) {
    FOR_EACH(k, READ) sums[k] += planes[(k * parts + part) * count + i];
  }
  transform(sums, taps);
  FOR_EACH(k, MADE) weights[weight_at(i, k, channels)] = taps[k];
}
