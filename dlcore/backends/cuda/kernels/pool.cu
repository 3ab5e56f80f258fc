// Max and average pooling of channels-last images, and their gradients.
//
// - Windows come from tables, so fixed and adaptive pooling are one. None is empty or includes padding.
// - A winner is row * width + column in its image. The first of equal cells wins, and so does any NaN.
// - Where windows span at most 16 cells each way, a `Winner` may be a byte: the low bits of both numbers.
// - Gradients gather: a thread owns a pack of one input cell's channels, and visits the windows that may
//   hold that cell.

#include "common.cuh"

// Along one axis: the input's size, the output's, and the distance between a window's cells.
struct Axis {
  int size, out, step;
};

// For each output along an axis: its cells, and its factor in the divisor of an average.
struct Window {
  int start, stop, divisor;
};

// For each cell along an axis: the outputs whose windows may hold it. With a step of 1, they all do.
struct Cover {
  int first, stop;
};

typedef Pack<float, LANES> Floats;

__device__ inline int winner_at(int row, int column, int width) {
  return sizeof(Winner) == 1 ? (row & 15) << 4 | (column & 15) : row * width + column;
}

// Python prints a pointwise formula as `cells_at`, so an activation that is only pooled never reaches memory.
template <typename Cells>
__device__ void max_pool(int i, Axis rows, Axis columns, int channels, const Window* row_windows,
                         const Window* column_windows, T* y, Winner* winners, Cells cells_at) {
  const Cell output = cell_at(i * LANES, rows.out, columns.out, channels);
  const Window down = row_windows[output.row], across = column_windows[output.column];
  const int plane = output.image * rows.size * columns.size * channels + output.channel;

  Floats best = {};
  Pack<Winner, LANES> winner = {};
  bool is_first = true;
  for (int row = down.start; row < down.stop; row += rows.step) {
    for (int column = across.start; column < across.stop; column += columns.step) {
      const Floats cells = widened(cells_at(plane + (row * columns.size + column) * channels));
      FOR_EACH(lane, LANES) {
        if (is_first || cells.at[lane] > best.at[lane] || is_nan(cells.at[lane])) {
          best.at[lane] = cells.at[lane];
          winner.at[lane] = winner_at(row, column, columns.size);
        }
      }
      is_first = false;
    }
  }
  store(y, i * LANES, narrowed<T>(best));
  store(winners, i * LANES, winner);
}

ELEMENTWISE Floats max_pool_grad(int i, const T* grad, const Winner* winners, Axis rows, Axis columns,
                                 int channels, const Cover* row_covers, const Cover* column_covers) {
  const Cell cell = cell_at(i * LANES, rows.size, columns.size, channels);
  const Cover down = row_covers[cell.row], across = column_covers[cell.column];
  const int own = winner_at(cell.row, cell.column, columns.size);

  Floats sum = {};
  ROLLED for (int row = down.first; row < down.stop; ++row) {
    ROLLED for (int column = across.first; column < across.stop; ++column) {
      const int output = ((cell.image * rows.out + row) * columns.out + column) * channels + cell.channel;
      const Pack<Winner, LANES> winner = load<LANES>(winners, output);
      const Floats share = widened(load<LANES>(grad, output));
      FOR_EACH(lane, LANES) sum.at[lane] += winner.at[lane] == own ? share.at[lane] : 0.0f;
    }
  }
  return sum;
}

ELEMENTWISE Floats avg_pool(int i, const T* x, Axis rows, Axis columns, int channels,
                            const Window* row_windows, const Window* column_windows) {
  const Cell output = cell_at(i * LANES, rows.out, columns.out, channels);
  const Window down = row_windows[output.row], across = column_windows[output.column];
  const int plane = output.image * rows.size * columns.size * channels + output.channel;

  Floats sum = {};
  for (int row = down.start; row < down.stop; ++row) {
    Floats row_sum = {};  // Row by row, so that the average of a whole image does not drift.
    for (int column = across.start; column < across.stop; ++column) {
      add_to(row_sum, widened(load<LANES>(x, plane + (row * columns.size + column) * channels)));
    }
    add_to(sum, row_sum);
  }
  FOR_EACH(lane, LANES) sum.at[lane] /= float(down.divisor) * across.divisor;
  return sum;
}

ELEMENTWISE Floats avg_pool_grad(int i, const T* grad, Axis rows, Axis columns, int channels,
                                 const Window* row_windows, const Window* column_windows,
                                 const Cover* row_covers, const Cover* column_covers) {
  const Cell cell = cell_at(i * LANES, rows.size, columns.size, channels);
  const Cover down = row_covers[cell.row], across = column_covers[cell.column];

  Floats sum = {};
  ROLLED for (int row = down.first; row < down.stop; ++row) {
    ROLLED for (int column = across.first; column < across.stop; ++column) {
      const int output = ((cell.image * rows.out + row) * columns.out + column) * channels + cell.channel;
      const Floats share = widened(load<LANES>(grad, output));
      const float divisor = float(row_windows[row].divisor) * column_windows[column].divisor;
      FOR_EACH(lane, LANES) sum.at[lane] += share.at[lane] / divisor;
    }
  }
  return sum;
}
