// Convolution with no workspace, for filters too short to be worth a matrix product.
//
// - Images lie channels-last. Filters lie as (tap row, tap column, channel, filter), so that neighbouring
//   threads read neighbouring weights.
// - A first layer has one group: each lane is a filter, and all lanes read the same cell.
// - A depthwise layer has `multiplier` filters for each channel. It has several lanes only if that is 1.

#include "direct.cuh"

// Calls `visit(input pixel, tap)` for each cell that an output reads.
template <typename Visit>
__device__ void for_each_cell(Cell output, ConvDim rows, ConvDim columns, Visit visit) {
  for (int tap_row = 0; tap_row < rows.kernel_size; ++tap_row) {
    const int row = cell_under(rows, output.row, tap_row);
    if (row == NONE) continue;
    for (int tap_column = 0; tap_column < columns.kernel_size; ++tap_column) {
      const int column = cell_under(columns, output.column, tap_column);
      if (column == NONE) continue;
      visit((output.image * rows.size + row) * columns.size + column,
            tap_row * columns.kernel_size + tap_column);
    }
  }
}

// One thread for each pack of the output.
ELEMENTWISE void first_layer(int i, const T* x, const T* weights, ConvDim rows, ConvDim columns, int channels,
                             int filters, T* y) {
  const Cell output = cell_at(i * LANES, rows.out, columns.out, filters);
  Floats sum = {};
  for_each_cell(output, rows, columns, [&](int pixel, int tap) {
    for (int channel = 0; channel < channels; ++channel) {
      const float cell = widened(x[pixel * channels + channel]);
      const Floats weight = floats_at(weights, (tap * channels + channel) * filters + output.channel);
      FOR_EACH(lane, LANES) sum.at[lane] += cell * weight.at[lane];
    }
  });
  store(y, i * LANES, narrowed<T>(sum));
}

// One thread for each pack of the output.
ELEMENTWISE void depthwise(int i, const T* x, const T* weights, ConvDim rows, ConvDim columns, int channels,
                           int filters, T* y) {
  const Cell output = cell_at(i * LANES, rows.out, columns.out, filters);
  const int multiplier = filters / channels, channel = output.channel / multiplier;
  Floats sum = {};
  for_each_cell(output, rows, columns, [&](int pixel, int tap) {
    const Floats weight = floats_at(weights, tap * filters + output.channel);
    add_products(sum, floats_at(x, pixel * channels + channel), weight);
  });
  store(y, i * LANES, narrowed<T>(sum));
}

// One thread for each pack of the input.
ELEMENTWISE void depthwise_input_grad(int i, const T* grad, const T* weights, ConvDim rows, ConvDim columns,
                                      int channels, int filters, T* x_grad) {
  const Cell cell = cell_at(i * LANES, rows.size, columns.size, channels);
  const int multiplier = filters / channels, first = cell.channel * multiplier;
  Floats sum = {};
  for_each_reader(cell, rows, columns, [&](int pixel, int tap) {
    for (int filter = first; filter < first + multiplier; ++filter) {
      add_products(sum, floats_at(grad, pixel * filters + filter), floats_at(weights, tap * filters + filter));
    }
  });
  store(x_grad, i * LANES, narrowed<T>(sum));
}

// A line is a pack of weights, and runs along the output rows of all the images.
COOPERATIVE void depthwise_weight_grad(const T* x, const T* grad, Lines lines, int this_block, ConvDim rows,
                                       ConvDim columns, int channels, int filters, float* sums) {
  const Share share = my_share(lines, this_block);
  const Cell tap = cell_at(share.inner * LANES, rows.kernel_size, columns.kernel_size, filters);
  const int multiplier = filters / channels, channel = tap.channel / multiplier;
  Floats sum = {};
  for (unsigned k = share.first; k < share.stop; k += share.step) {
    const int image = k / rows.out, row = cell_under(rows, k % rows.out, tap.row);
    if (row == NONE) continue;
    Floats row_sum = {};
    for (int output = 0; output < columns.out; ++output) {
      const int column = cell_under(columns, output, tap.column);
      if (column == NONE) continue;
      const Floats cells = floats_at(x, ((image * rows.size + row) * columns.size + column) * channels + channel);
      add_products(row_sum, cells, floats_at(grad, (k * columns.out + output) * filters + tap.channel));
    }
    add_to(sum, row_sum);
  }
  sum = line_sum(lines, sum);
  if (share.leads) store(sums, share.result * LANES, sum);
}
