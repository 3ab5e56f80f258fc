// Maxima and their places, along the lines of an (outer, along, inner) array.
//
// - A NaN is the maximum. Among equals, and among NaNs, the first one wins.
// - No line is empty. The lines of an argmax are never split.

#include "lines.cuh"

COOPERATIVE void max_lines(const T* x, Lines lines, int this_block, T* maxima) {
  const Share share = my_share(lines, this_block);
  T best = x[share.start];
  for (unsigned k = share.first; k < share.stop; k += share.step) best = larger(best, x[share.at(k)]);
  best = line_max(lines, best);
  if (share.leads) maxima[share.result] = best;
}

struct Candidate {
  T value;
  unsigned place;
};

__device__ inline Candidate better(Candidate a, Candidate b) {
  const bool tied = a.value == b.value || (is_nan(a.value) && is_nan(b.value));
  if (tied) return a.place < b.place ? a : b;
  return a.value > b.value || is_nan(a.value) ? a : b;
}

COOPERATIVE void argmax_lines(const T* x, Lines lines, int this_block, int64* places) {
  const Share share = my_share(lines, this_block);
  Candidate best = {x[share.start], 0};
  for (unsigned k = share.first; k < share.stop; k += share.step) best = better(best, {x[share.at(k)], k});
  best = merge_line(lines, best, [](Candidate a, Candidate b) { return better(a, b); });
  if (share.leads) places[share.result] = best.place;
}
