// The two halves of convolution that are not matrix products: images to patches, and back.
//
// - Images lie channels-last. Patches lie as (image, output row, output column, group, tap row, tap column,
//   channel in the group), so one group's patch is in the same order as one filter.
// - Patches exist for only a few images at a time, starting at `first_image`.
// - Both directions gather: a thread owns the pack that it writes. A pack lies within one group.

#include "sliding.cuh"

// One thread for each pack of the patches.
ELEMENTWISE void gather_patches(int i, const T* images, int first_image, ConvDim rows, ConvDim columns,
                                int groups, int group_channels, T* patches) {
  const Cell tap = cell_at(i * LANES, rows.kernel_size, columns.kernel_size, group_channels);
  const Cell output = cell_at(tap.image, rows.out, columns.out, groups);
  const int group = output.channel;
  const int row = cell_under(rows, output.row, tap.row);
  const int column = cell_under(columns, output.column, tap.column);
  Pack<T, LANES> cells = {};
  if (row != NONE && column != NONE) {
    const int pixel = ((first_image + output.image) * rows.size + row) * columns.size + column;
    cells = load<LANES>(images, (pixel * groups + group) * group_channels + tap.channel);
  }
  store(patches, i * LANES, cells);
}

// One thread for each pack of the images: the sum over every patch that holds it.
ELEMENTWISE void sum_patches(int i, const T* patches, int first_image, ConvDim rows, ConvDim columns, int groups,
                             int group_channels, T* images) {
  const int channels = groups * group_channels, taps = rows.kernel_size * columns.kernel_size;
  const Cell cell = cell_at(i * LANES, rows.size, columns.size, channels);
  const int group = cell.channel / group_channels, channel = cell.channel % group_channels;
  Floats sum = {};
  for_each_reader(cell, rows, columns, [&](int pixel, int tap) {
    const int patch = pixel * groups + group;
    add_to(sum, widened(load<LANES>(patches, (patch * taps + tap) * group_channels + channel)));
  });
  store(images, first_image * rows.size * columns.size * channels + i * LANES, narrowed<T>(sum));
}
