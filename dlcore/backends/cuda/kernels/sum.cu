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
template <int N, int IN_FLIGHT, typename Series>
__device__ void sum_lines(Lines lines, int this_block, T* const (&totals)[N], Series add_terms) {
  const Share share = my_share(lines, this_block);
  struct AllTerms {
    Terms at[N];
  };
  Terms sums[N] = {};
  const auto terms_at = [&](unsigned place) {
    // Adding to -0 changes nothing, so the compiler drops it.
    AllTerms terms;
    FOR_EACH(n, N) FOR_EACH(lane, LANES) terms.at[n].at[lane] = -T(0);
    add_terms(share.at(place), terms.at);
    return terms;
  };
  for_each_place<IN_FLIGHT>(share, terms_at, [&](const AllTerms& terms) {
    FOR_EACH(n, N) add_to(sums[n], terms.at[n]);
  });
  FOR_EACH(n, N) {
    const auto total = line_sum(lines, by_line(sums[n]));
    if (share.leads) store(totals[n], share.result * (FOLDED ? 1 : LANES), total);
  }
}
