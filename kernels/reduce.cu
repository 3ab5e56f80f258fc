// Sums, maxima and their places, along the lines of an (outer, along, inner) array.
//
// - A thread adds only a few dozen terms before the tree takes over, so a long sum does not drift.
// - A NaN is the maximum. Among equals, and among NaNs, the first one wins.
// - Only a sum may have empty lines. The lines of an argmax are never split.

#include "lines.cuh"

// Sums N series at once, where `terms_at(i, terms)` gives each one's term for element i.
// Python prints a pointwise formula as `terms_at`, so the terms never reach memory.
template <int N, typename Terms>
__device__ void sum_lines(Lines lines, T* const (&totals)[N], Terms terms_at) {
  const Share share = my_share(lines);
  T sums[N] = {};
  for (unsigned k = share.first; k < share.stop; k += share.step) {
    T terms[N];
    terms_at(share.at(k), terms);
    for (int n = 0; n < N; ++n) sums[n] += terms[n];
  }
  for (int n = 0; n < N; ++n) {
    const T total = line_sum(sums[n]);
    if (share.leads) totals[n][share.result] = total;
  }
}

COOPERATIVE void max_lines(const T* x, Lines lines, T* maxima) {
  const Share share = my_share(lines);
  T best = x[share.start];
  for (unsigned k = share.first; k < share.stop; k += share.step) best = larger(best, x[share.at(k)]);
  best = line_max(best);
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

COOPERATIVE void argmax_lines(const T* x, Lines lines, int64* places) {
  const Share share = my_share(lines);
  Candidate best = {x[share.start], 0};
  for (unsigned k = share.first; k < share.stop; k += share.step) best = better(best, {x[share.at(k)], k});
  best = merge_line(best, [](Candidate a, Candidate b) { return better(a, b); });
  if (share.leads) places[share.result] = best.place;
}
