// Depthwise convolution with one filter for each channel, whose TAPS and STRIDE along a row are compiled in.
//
// - A thread takes RUN neighbours in a row, so that it loads what they share once.
// - Images and filters lie as in direct.cu, which has the kernels for any other depthwise layer.

#include "direct.cuh"

constexpr int RUN = 4;  // a multiple of STRIDE
constexpr int SPAN = (RUN - 1) * STRIDE + TAPS;  // the cells that a run of outputs reads

// Neighbouring pixels of a row, for one pack of channels. They are zero outside the row.
template <int COUNT>
struct Window {
  Floats at[COUNT] = {};

  // `row` counts through all the images.
  __device__ Window(const T* array, int row, int width, int first, int channels, int channel) {
    FOR_EACH(k, COUNT) {
      const unsigned column = first + k;
      if (column < unsigned(width)) at[k] = floats_at(array, (row * width + column) * channels + channel);
    }
  }
};

__device__ inline void store_run(T* array, const Floats (&sums)[RUN], int row, int width, int first,
                                 int channels, int channel) {
  FOR_EACH(k, RUN) {
    const unsigned column = first + k;
    if (column >= unsigned(width)) continue;
    store(array, (row * width + column) * channels + channel, narrowed<T>(sums[k]));
  }
}

// One thread for each pack of each of a row's `runs` of outputs.
ELEMENTWISE void depthwise_runs(int i, const T* x, const T* weights, ConvDim rows, ConvDim columns,
                                int channels, int runs, T* y) {
  const Cell run = cell_at(i * LANES, rows.out, runs, channels);
  const int first = run.column * RUN, left = first * STRIDE - columns.pad;
  Floats sums[RUN] = {};
  for (int tap_row = 0; tap_row < rows.kernel_size; ++tap_row) {
    const int row = cell_under(rows, run.row, tap_row);
    if (row == NONE) continue;
    const Window<SPAN> cells(x, run.image * rows.size + row, columns.size, left, channels, run.channel);
    const Window<TAPS> taps(weights, tap_row, TAPS, 0, channels, run.channel);
    FOR_EACH(k, RUN) FOR_EACH(tap, TAPS) add_products(sums[k], cells.at[k * STRIDE + tap], taps.at[tap]);
  }
  store_run(y, sums, run.image * rows.out + run.row, columns.out, first, channels, run.channel);
}

// One thread for each pack of each of a row's `runs` of cells. They start in the padding, so that a cell's
// place in its run decides which taps read it.
ELEMENTWISE void depthwise_runs_input_grad(int i, const T* grad, const T* weights, ConvDim rows,
                                           ConvDim columns, int channels, int runs, T* x_grad) {
  constexpr int BEFORE = (TAPS - 1) / STRIDE, READERS = BEFORE + RUN / STRIDE;
  const Cell run = cell_at(i * LANES, rows.size, runs, channels);
  const int first = run.column * RUN, left = first / STRIDE - BEFORE;
  Floats sums[RUN] = {};
  for (int tap_row = 0; tap_row < rows.kernel_size; ++tap_row) {
    const int row = output_over(rows, run.row, tap_row);
    if (row == NONE) continue;
    const Window<READERS> grads(grad, run.image * rows.out + row, columns.out, left, channels, run.channel);
    const Window<TAPS> taps(weights, tap_row, TAPS, 0, channels, run.channel);
    FOR_EACH(reader, READERS) FOR_EACH(tap, TAPS) {
      const int k = (reader - BEFORE) * STRIDE + tap;
      if (0 <= k && k < RUN) add_products(sums[k], grads.at[reader], taps.at[tap]);
    }
  }
  const int row = run.image * rows.size + run.row;
  store_run(x_grad, sums, row, columns.size, first - columns.pad, channels, run.channel);
}

// A line is a pack of channels in one row of the filter, and runs along the output rows of all the images.
COOPERATIVE void depthwise_runs_weight_grad(const T* x, const T* grad, Lines lines, int this_block,
                                            ConvDim rows, ConvDim columns, int channels, float* sums) {
  const Share share = my_share(lines, this_block);
  const int tap_row = share.inner * LANES / channels, channel = share.inner * LANES % channels;
  Floats totals[TAPS] = {};
  for (unsigned place = share.first; place < share.stop; place += share.step) {
    const int image = place / rows.out, row = cell_under(rows, place % rows.out, tap_row);
    if (row == NONE) continue;
    Floats row_sums[TAPS] = {};
    ROLLED for (int first = 0; first < columns.out; first += RUN) {
      const int left = first * STRIDE - columns.pad;
      const Window<SPAN> cells(x, image * rows.size + row, columns.size, left, channels, channel);
      const Window<RUN> grads(grad, place, columns.out, first, channels, channel);
      FOR_EACH(k, RUN) FOR_EACH(tap, TAPS) {
        add_products(row_sums[tap], cells.at[k * STRIDE + tap], grads.at[k]);
      }
    }
    FOR_EACH(tap, TAPS) add_to(totals[tap], row_sums[tap]);
  }
  const int filter_row = share.result * LANES / channels;  // counted through all the splits
  FOR_EACH(tap, TAPS) {
    const Floats total = line_sum(lines, totals[tap]);
    if (share.leads) store(sums, (filter_row * TAPS + tap) * channels + channel, total);
  }
}
