// Each channel's mean and biased variance, in one pass over a (samples, channels) array of packs.
//
// - The sums are of distances from the channel's first sample, and are kept in double precision. The
//   variance then stays accurate when the mean dwarfs the spread, and is exactly 0 for a constant channel.
// - Consumer GPUs are slow at doubles, so a thread sums its own few samples as floats, about its own first.
// - There is at least one sample.

#include "lines.cuh"

typedef Pack<float, LANES> Floats;
typedef Pack<double, LANES> Doubles;

// Writes (splits, channels) partial sums, for `finish_moments`.
COOPERATIVE void partial_moments(const T* x, Lines lines, int this_block, double* sums, double* squares) {
  const Share share = my_share(lines, this_block);
  const auto sample_at = [&](unsigned place) { return widened(load<LANES>(x, share.at(place) * LANES)); };
  const Floats origin = share.stop > 0 ? sample_at(0) : Floats{};  // Without a line, that is another block's.
  const Floats own_origin = share.first < share.stop ? sample_at(share.first) : origin;

  Floats own_sum = {}, own_square = {};
  int count = 0;
#pragma unroll 4
  for (unsigned k = share.first; k < share.stop; k += share.step, ++count) {
    const Floats sample = sample_at(k);
    FOR_EACH(lane, LANES) {
      const float distance = sample.at[lane] - own_origin.at[lane];
      own_sum.at[lane] += distance;
      own_square.at[lane] += distance * distance;
    }
  }

  Doubles sum, square;
  FOR_EACH(lane, LANES) {
    const double shift = double(own_origin.at[lane]) - origin.at[lane];
    sum.at[lane] = own_sum.at[lane] + count * shift;
    square.at[lane] = own_square.at[lane] + shift * (own_sum.at[lane] + sum.at[lane]);
  }
  sum = line_sum(lines, sum);
  square = line_sum(lines, square);
  if (share.leads) {
    store(sums, share.result * LANES, sum);
    store(squares, share.result * LANES, square);
  }
}

// Here `lines` describes the partial sums, and is not split.
COOPERATIVE void finish_moments(const T* x, const double* sums, const double* squares, Lines lines,
                                int this_block, int samples, float* means, float* variances) {
  const Share share = my_share(lines, this_block);
  Doubles sum = {}, square = {};
#pragma unroll 2
  for (unsigned k = share.first; k < share.stop; k += share.step) {
    add_to(sum, load<LANES>(sums, share.at(k) * LANES));
    add_to(square, load<LANES>(squares, share.at(k) * LANES));
  }
  sum = line_sum(lines, sum);
  square = line_sum(lines, square);
  if (!share.leads) return;
  FOR_EACH(lane, LANES) {
    const int channel = share.result * LANES + lane;
    const double mean_distance = sum.at[lane] / samples, mean_square = square.at[lane] / samples;
    means[channel] = widened(x[channel]) + mean_distance;
    variances[channel] = larger(mean_square - mean_distance * mean_distance, 0.0);
  }
}
