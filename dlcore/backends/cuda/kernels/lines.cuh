// How the threads of a cooperative kernel share the lines of an (outer, along, inner) array.
//
// - A block is MAX_THREADS threads: `across` of them run over `inner`, so that a warp reads neighbours,
//   `down` along the lines, and the rest over `outer`. Both numbers are powers of two.
// - A long line is split between several blocks. Their results form an (outer, splits, inner) array.
// - Every thread reaches every barrier: one with no line to work on has an empty share.
// - The order of merging depends on the shape alone.

#ifndef LINES_CUH
#define LINES_CUH

#include "common.cuh"

constexpr int MAX_THREADS = 256;

struct Lines {
  int outer, along, inner, splits, across, down;
};

// One thread's part of a line: places first, first + step, ... below stop. Unsigned, since the last
// step may pass 2^31.
struct Share {
  unsigned first, stop, step;
  int start, stride;  // of the whole line, in the array
  int outer, inner;   // which line it is
  int result;         // where the block's result for this line belongs
  bool leads;         // whether this thread stores that result

  __device__ int at(unsigned place) const { return start + place * stride; }
};

__device__ inline Share my_share(Lines lines, int block) {
  const Cell thread = cell_at(threadIdx.x, lines.down, lines.across, 1);
  const Cell tile = cell_at(block, lines.splits, ceil_div(lines.inner, lines.across), 1);
  const int split = tile.row;

  Share share;
  share.outer = tile.image * (MAX_THREADS / lines.down / lines.across) + thread.image;
  share.inner = tile.column * lines.across + thread.column;
  if (share.outer >= lines.outer || share.inner >= lines.inner) return {};
  share.first = split * lines.down + thread.row;
  share.stop = lines.along;
  share.step = lines.splits * lines.down;
  share.start = share.outer * lines.along * lines.inner + share.inner;
  share.stride = lines.inner;
  share.result = (share.outer * lines.splits + split) * lines.inner + share.inner;
  share.leads = thread.row == 0;
  return share;
}

// Calls `take(read(place))` along a share, in order. The compiler moves no load past a loop's exit, so each
// turn reads IN_FLIGHT places before it takes any. Beyond the end, it reads its first place again.
template <int IN_FLIGHT, typename Read, typename Take>
__device__ void for_each_place(Share share, Read read, Take take) {
  ROLLED for (unsigned first = share.first; first < share.stop; first += IN_FLIGHT * share.step) {
    const auto exists = [&](int k) { return first + k * share.step < share.stop; };
    decltype(read(first)) found[IN_FLIGHT];
    FOR_EACH(k, IN_FLIGHT) found[k] = read(exists(k) ? first + k * share.step : first);
    FOR_EACH(k, IN_FLIGHT) {
      if (exists(k)) take(found[k]);
    }
  }
}

// Room for one state of each thread. All the parts of a merged kernel use the same.
__device__ inline void* shared_states() {
  __shared__ Pack<double, 4> states[MAX_THREADS];
  return states;
}

// Merges the states of the block's threads that are on one line, as a tree. Each of them gets the result.
template <typename State, typename Merge>
__device__ State merge_line(Lines lines, State mine, Merge merge) {
  static_assert(sizeof(State) <= sizeof(Pack<double, 4>), "the state is too large");
  State* states = static_cast<State*>(shared_states());
  const int me = threadIdx.x, row = me / lines.across % lines.down;

  states[me] = mine;
  __syncthreads();
  ROLLED for (int half = lines.down / 2; half > 0; half /= 2) {
    if (row < half) states[me] = merge(states[me], states[me + half * lines.across]);
    __syncthreads();
  }
  const State merged = states[me - row * lines.across];
  __syncthreads();  // The next call overwrites `states`.
  return merged;
}

template <typename Numbers>
__device__ Numbers line_sum(Lines lines, Numbers mine) {
  return merge_line(lines, mine, [](Numbers a, Numbers b) { return add_to(a, b), a; });
}

template <typename Number>
__device__ Number line_max(Lines lines, Number mine) {
  return merge_line(lines, mine, [](Number a, Number b) { return larger(a, b); });
}

#endif
