// Each channel's mean and biased variance, in one pass over a (samples, channels) array of packs.
//
// - The sums are of distances from the channel's first sample, and are kept in double precision. The
//   variance then stays accurate when the mean dwarfs the spread, and is exactly 0 for a constant channel.
// - Consumer GPUs are slow at doubles, so a thread sums its own few samples as floats, about its own first.
// - A place on a line is GROUP consecutive samples, which a thread loads together.
// - There is at least one sample.

#include "lines.cuh"

typedef Pack<float, LANES> Floats;
// No more doubles than this fit the state that a block merges.
constexpr int DOUBLES = LANES < 4 ? LANES : 4;
typedef Pack<double, DOUBLES> Doubles;

// Writes (splits, channels) partial sums and each channel's first sample, for `finish_moments`.
COOPERATIVE void partial_moments(const T* x, Lines lines, int this_block, double* sums, double* squares,
                                 float* origins) {
  const Share share = my_share(lines, this_block);
  const auto sample_at = [&](unsigned sample) { return widened(load<LANES>(x, share.at(sample) * LANES)); };
  const Floats origin = share.stop > 0 ? sample_at(0) : Floats{};  // Without a line, that is another block's.
  const Floats own_origin = share.first < share.stop ? sample_at(share.first * GROUP) : origin;

  Floats own_sum = {}, own_square = {};
  int count = 0;
  const auto group_at = [&](unsigned place) {
    Pack<Floats, GROUP> group;
    FOR_EACH(member, GROUP) group.at[member] = sample_at(place * GROUP + member);
    return group;
  };
  for_each_place<4 / GROUP>(share, group_at, [&](const Pack<Floats, GROUP>& group) {
    count += GROUP;
    FOR_EACH(member, GROUP) FOR_EACH(lane, LANES) {
      const float distance = group.at[member].at[lane] - own_origin.at[lane];
      own_sum.at[lane] += distance;
      own_square.at[lane] += distance * distance;
    }
  });

  if (share.leads && share.first == 0) store(origins, share.inner * LANES, origin);
  FOR_EACH(part, LANES / DOUBLES) {
    Doubles sum, square;
    FOR_EACH(k, DOUBLES) {
      const int lane = part * DOUBLES + k;
      const double shift = double(own_origin.at[lane]) - origin.at[lane];
      sum.at[k] = own_sum.at[lane] + count * shift;
      square.at[k] = own_square.at[lane] + shift * (own_sum.at[lane] + sum.at[k]);
    }
    sum = line_sum(lines, sum);
    square = line_sum(lines, square);
    if (share.leads) {
      store(sums, share.result * LANES + part * DOUBLES, sum);
      store(squares, share.result * LANES + part * DOUBLES, square);
    }
  }
}

// Here `lines` describes the partial sums, and is not split.
COOPERATIVE void finish_moments(const double* sums, const double* squares, const float* origins, Lines lines,
                                int this_block, int samples, float* means, float* variances) {
  const Share share = my_share(lines, this_block);
  Doubles sum = {}, square = {};
  const auto both_at = [&](unsigned place) {
    const int element = share.at(place) * LANES;
    return Pack<Doubles, 2>{{load<DOUBLES>(sums, element), load<DOUBLES>(squares, element)}};
  };
  for_each_place<4>(share, both_at, [&](const Pack<Doubles, 2>& both) {
    add_to(sum, both.at[0]);
    add_to(square, both.at[1]);
  });
  sum = line_sum(lines, sum);
  square = line_sum(lines, square);
  if (!share.leads) return;
  FOR_EACH(lane, LANES) {
    const int channel = share.result * LANES + lane;
    const double mean_distance = sum.at[lane] / samples, mean_square = square.at[lane] / samples;
    means[channel] = origins[channel] + mean_distance;
    variances[channel] = larger(mean_square - mean_distance * mean_distance, 0.0);
  }
}
