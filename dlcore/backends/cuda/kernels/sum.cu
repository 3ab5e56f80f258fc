// Sums along the lines of an (outer, along, inner) array of packs.
//
// - A thread adds only a few dozen terms before the tree takes over, so a long sum does not drift.
// - The lanes of a pack belong to neighbouring lines, or else, if FOLDED, to one line.
// - A line may be empty.

#include "lines.cuh"

typedef Pack<T, LANES> Terms;

__device__ inline auto by_line(Terms terms) {
  if constexpr (FOLDED) {
    Pack<T, 1> total = {};
    FOR_EACH(lane, LANES) total.at[0] += terms.at[lane];
    return total;
  } else {
    return terms;
  }
}

// Sums N series at once, where `add_terms(i, sums)` adds each one's terms at pack `i` of the array.
// Python prints a pointwise formula as `add_terms`, so the terms never reach memory.
template <int N, typename Series>
__device__ void sum_lines(Lines lines, int this_block, T* const (&totals)[N], Series add_terms) {
  const Share share = my_share(lines, this_block);
  Terms sums[N] = {};
#pragma unroll 2
  for (unsigned k = share.first; k < share.stop; k += share.step) add_terms(share.at(k), sums);
  FOR_EACH(n, N) {
    const auto total = line_sum(lines, by_line(sums[n]));
    if (share.leads) store(totals[n], share.result * (FOLDED ? 1 : LANES), total);
  }
}
