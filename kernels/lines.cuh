// How the threads of a cooperative kernel share the lines of an (outer, along, inner) array.
//
// - A block's x runs over `inner`, its y along the lines and its z over `outer`, so a warp reads neighbours.
// - A long line is split between several blocks. Their results form an (outer, splits, inner) array.
// - blockDim.y is a power of two, and a block has at most MAX_THREADS threads.
// - Every thread reaches every barrier: one with no line to work on has an empty share.
// - The order of merging depends on the shape alone.

#include "common.cuh"

constexpr int MAX_THREADS = 256;

struct Lines {
  int outer, along, inner, splits;
};

// One thread's part of a line: places first, first + step, ... below stop. Unsigned, since the last
// step may pass 2^31.
struct Share {
  unsigned first, stop, step;
  int start, stride;  // of the whole line, in the array
  int result;         // where the block's result for this line belongs
  bool leads;         // whether this thread stores that result

  __device__ int at(unsigned place) const { return start + place * stride; }
};

__device__ inline Share my_share(Lines lines) {
  const int tiles = ceil_div(lines.inner, blockDim.x);
  const int split = blockIdx.x / tiles % lines.splits;
  const int inner = blockIdx.x % tiles * blockDim.x + threadIdx.x;
  const int outer = blockIdx.x / tiles / lines.splits * blockDim.z + threadIdx.z;
  if (inner >= lines.inner || outer >= lines.outer) return {};

  Share share;
  share.first = split * blockDim.y + threadIdx.y;
  share.stop = lines.along;
  share.step = lines.splits * blockDim.y;
  share.start = outer * lines.along * lines.inner + inner;
  share.stride = lines.inner;
  share.result = (outer * lines.splits + split) * lines.inner + inner;
  share.leads = threadIdx.y == 0;
  return share;
}

// Merges the states of the block's threads that are on one line, as a tree. Each of them gets the result.
template <typename State, typename Merge>
__device__ State merge_line(State mine, Merge merge) {
  __shared__ State states[MAX_THREADS];
  const int leader = threadIdx.z * blockDim.y * blockDim.x + threadIdx.x;
  const int me = leader + threadIdx.y * blockDim.x;

  states[me] = mine;
  __syncthreads();
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y < half) states[me] = merge(states[me], states[me + half * blockDim.x]);
    __syncthreads();
  }
  const State merged = states[leader];
  __syncthreads();  // The next call overwrites `states`.
  return merged;
}

template <typename Number>
__device__ Number line_sum(Number mine) {
  return merge_line(mine, [](Number a, Number b) { return a + b; });
}

template <typename Number>
__device__ Number line_max(Number mine) {
  return merge_line(mine, [](Number a, Number b) { return larger(a, b); });
}
