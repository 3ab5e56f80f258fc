// The two halves of convolution that are not matrix products: images to patches, and back.
//
// - Images lie channels-last. Patches lie as (image, output row, output column, group, tap row, tap column,
//   channel in the group), so one group's patch is in the same order as one filter.
// - Patches exist for only a few images at a time, starting at `first_image`.
// - Both directions gather: a thread owns the element that it writes.

#include "common.cuh"

// A filter sliding along one axis. Tap t of output o reads cell o * stride - pad + t * dilation.
struct Slide {
  int size, out, taps, stride, pad, dilation;
};

constexpr int NONE = -1;

// The cell that a tap of an output reads, or NONE in the padding.
__device__ inline int cell_under(Slide axis, int output, int tap) {
  const int cell = output * axis.stride - axis.pad + tap * axis.dilation;
  return cell >= 0 && cell < axis.size ? cell : NONE;
}

// The output that reads a cell with this tap, or NONE.
__device__ inline int output_over(Slide axis, int cell, int tap) {
  const int travel = cell + axis.pad - tap * axis.dilation;
  const int output = travel / axis.stride;
  return travel >= 0 && travel % axis.stride == 0 && output < axis.out ? output : NONE;
}

// One thread for each element of the patches.
ELEMENTWISE void gather_patches(int i, const float* images, int first_image, Slide rows, Slide columns,
                                int groups, int group_channels, float* patches) {
  const Cell tap = cell_at(i, rows.taps, columns.taps, group_channels);
  const Cell output = cell_at(tap.image, rows.out, columns.out, groups);
  const int group = output.channel;
  const int row = cell_under(rows, output.row, tap.row);
  const int column = cell_under(columns, output.column, tap.column);
  if (row == NONE || column == NONE) {
    patches[i] = 0;
    return;
  }
  const int pixel = ((first_image + output.image) * rows.size + row) * columns.size + column;
  patches[i] = images[(pixel * groups + group) * group_channels + tap.channel];
}

// One thread for each element of the images: the sum over every patch that holds it.
ELEMENTWISE void sum_patches(int i, const float* patches, int first_image, Slide rows, Slide columns,
                             int groups, int group_channels, float* images) {
  const int channels = groups * group_channels;
  const Cell cell = cell_at(i, rows.size, columns.size, channels);
  const int group = cell.channel / group_channels, channel = cell.channel % group_channels;
  float sum = 0;
  for (int tap_row = 0; tap_row < rows.taps; ++tap_row) {
    const int row = output_over(rows, cell.row, tap_row);
    if (row == NONE) continue;
    for (int tap_column = 0; tap_column < columns.taps; ++tap_column) {
      const int column = output_over(columns, cell.column, tap_column);
      if (column == NONE) continue;
      const int patch = ((cell.image * rows.out + row) * columns.out + column) * groups + group;
      sum += patches[((patch * rows.taps + tap_row) * columns.taps + tap_column) * group_channels + channel];
    }
  }
  images[first_image * rows.size * columns.size * channels + i] = sum;
}
