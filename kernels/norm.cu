// Each channel's mean and biased variance, in one pass over a (samples, channels) array.
//
// - The sums are of distances from the channel's first sample, and are kept in double precision. The
//   variance then stays accurate when the mean dwarfs the spread, and is exactly 0 for a constant channel.
// - There is at least one sample.

#include "lines.cuh"

// Writes (splits, channels) partial sums, for `finish_moments`.
COOPERATIVE void partial_moments(const float* x, Lines lines, double* sums, double* squares) {
  const Share share = my_share(lines);
  const double origin = x[share.start];
  double sum = 0, square = 0;
  for (unsigned k = share.first; k < share.stop; k += share.step) {
    const double distance = x[share.at(k)] - origin;
    sum += distance;
    square += distance * distance;
  }
  sum = line_sum(sum);
  square = line_sum(square);
  if (share.leads) {
    sums[share.result] = sum;
    squares[share.result] = square;
  }
}

// Here `lines` describes the partial sums, and is not split.
COOPERATIVE void finish_moments(const float* x, const double* sums, const double* squares, Lines lines,
                                int samples, float* means, float* variances) {
  const Share share = my_share(lines);
  double sum = 0, square = 0;
  for (unsigned k = share.first; k < share.stop; k += share.step) {
    sum += sums[share.at(k)];
    square += squares[share.at(k)];
  }
  const double mean_distance = line_sum(sum) / samples;
  const double mean_square = line_sum(square) / samples;
  if (share.leads) {
    const int channel = share.result;
    means[channel] = x[channel] + mean_distance;
    variances[channel] = larger(mean_square - mean_distance * mean_distance, 0.0);
  }
}
