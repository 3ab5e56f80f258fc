// Max and average pooling of channels-last images, and their gradients.
//
// - Windows come from tables, so fixed and adaptive pooling are one. None is empty or includes padding.
// - A winner is row * width + column in its image. The first of equal cells wins, and so does any NaN.
// - Gradients gather: a thread owns one input cell, and visits the windows that may hold it.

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

ELEMENTWISE void max_pool(int i, const float* x, Axis rows, Axis columns, int channels,
                          const Window* row_windows, const Window* column_windows, float* y, int* winners) {
  const Cell output = cell_at(i, rows.out, columns.out, channels);
  const Window down = row_windows[output.row], across = column_windows[output.column];
  const float* plane = x + output.image * rows.size * columns.size * channels + output.channel;

  int winner = down.start * columns.size + across.start;
  float best = plane[winner * channels];
  for (int row = down.start; row < down.stop; row += rows.step) {
    for (int column = across.start; column < across.stop; column += columns.step) {
      const int pixel = row * columns.size + column;
      const float value = plane[pixel * channels];
      if (value > best || is_nan(value)) {
        best = value;
        winner = pixel;
      }
    }
  }
  y[i] = best;
  winners[i] = winner;
}

ELEMENTWISE void max_pool_grad(int i, const float* grad, const int* winners, Axis rows, Axis columns,
                               int channels, const Cover* row_covers, const Cover* column_covers,
                               float* x_grad) {
  const Cell cell = cell_at(i, rows.size, columns.size, channels);
  const Cover down = row_covers[cell.row], across = column_covers[cell.column];
  const int pixel = cell.row * columns.size + cell.column;

  float sum = 0;
  for (int row = down.first; row < down.stop; ++row) {
    for (int column = across.first; column < across.stop; ++column) {
      const int output = ((cell.image * rows.out + row) * columns.out + column) * channels + cell.channel;
      if (winners[output] == pixel) sum += grad[output];
    }
  }
  x_grad[i] = sum;
}

ELEMENTWISE void avg_pool(int i, const float* x, Axis rows, Axis columns, int channels,
                          const Window* row_windows, const Window* column_windows, float* y) {
  const Cell output = cell_at(i, rows.out, columns.out, channels);
  const Window down = row_windows[output.row], across = column_windows[output.column];
  const float* plane = x + output.image * rows.size * columns.size * channels + output.channel;

  float sum = 0;
  for (int row = down.start; row < down.stop; ++row) {
    float row_sum = 0;  // Row by row, so that the average of a whole image does not drift.
    for (int column = across.start; column < across.stop; ++column) {
      row_sum += plane[(row * columns.size + column) * channels];
    }
    sum += row_sum;
  }
  y[i] = sum / (float(down.divisor) * across.divisor);
}

ELEMENTWISE void avg_pool_grad(int i, const float* grad, Axis rows, Axis columns, int channels,
                               const Window* row_windows, const Window* column_windows,
                               const Cover* row_covers, const Cover* column_covers, float* x_grad) {
  const Cell cell = cell_at(i, rows.size, columns.size, channels);
  const Cover down = row_covers[cell.row], across = column_covers[cell.column];

  float sum = 0;
  for (int row = down.first; row < down.stop; ++row) {
    for (int column = across.first; column < across.stop; ++column) {
      const int output = ((cell.image * rows.out + row) * columns.out + column) * channels + cell.channel;
      sum += grad[output] / (float(row_windows[row].divisor) * column_windows[column].divisor);
    }
  }
  x_grad[i] = sum;
}
