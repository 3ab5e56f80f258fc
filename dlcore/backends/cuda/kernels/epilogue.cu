// A convolution's input gradient, with a formula and its sums over the pixels as the GEMM's epilogue.
//
// - The formula gets the gradient rounded to bfloat16, as it would from memory. CHANNELS is whole chunks.
// - Python prints it as `compute(element, gradient, terms)`, which gives the terms of N sums and returns what
//   `keep(element, results)` stores.

#include "implicit_gemm.cu"

constexpr int TURNS = TILE_M / DOWN, CHANNEL_TILES = tiles_of(CHANNELS, TILE_N);

typedef Pack<float, CHUNK> Terms;

// The pixel of each of a thread's chunks of the tile, or OUTSIDE.
typedef Pack<unsigned, TURNS> Pixels;

__device__ inline unsigned own_channel() {
  return blockIdx.x % CHANNEL_TILES * TILE_N + threadIdx.x % ACROSS * CHUNK;
}

// Leaves the gradient's tile in shared memory.
__device__ inline Pixels stage_input_grad(const T* grad, const T* weights, int batch, Extent rows,
                                          Extent columns, int height, int width) {
  Pixels pixels;
  const auto finish = [&](const Accumulators& sums, unsigned first_row, unsigned, unsigned count, auto of) {
    stage_tile(sums);
    FOR_EACH(turn, TURNS) {
      const unsigned row = first_row + threadIdx.x / ACROSS + turn * DOWN;
      pixels.at[turn] = row < count && own_channel() < CHANNELS ? of(row) : OUTSIDE;
    }
  };
  input_grad(grad, weights, batch, rows, columns, height, width, finish);
  return pixels;
}

// Adds up a series over the block, into the block's row of (row tiles, CHANNELS) `totals`.
__device__ inline void sum_columns(Terms own, int series, float* totals) {
  float* partial = reinterpret_cast<Pack<float, THREADS * CHUNK>*>(&staged()[TILE_M * PITCH])[series].at;
  store(partial, threadIdx.x * CHUNK, own);
  __syncthreads();
  static_assert(TILE_N <= THREADS, "each column needs a thread");
  if (const unsigned column = threadIdx.x; column < TILE_N) {
    float total = 0;
    FOR_EACH(row, DOWN) total += partial[row * TILE_N + column];
    const unsigned channel = blockIdx.x % CHANNEL_TILES * TILE_N + column;
    if (channel < CHANNELS) totals[blockIdx.x / CHANNEL_TILES * CHANNELS + channel] = total;
  }
}

// A thread reads GROUP chunks before it stores any, which keeps enough bytes in flight. So that no branch
// parts the loads, a chunk that is outside reads the first pixel, and its results are dropped.
template <int N, int GROUP, typename Compute, typename Keep>
__device__ void apply_epilogue(Pixels pixels, unsigned channel, float* const* totals, Compute compute,
                               Keep keep) {
  Terms sums[2] = {};
  FOR_EACH(group, TURNS / GROUP) {
    decltype(compute(0, Chunk{}, sums)) results[GROUP];
    FOR_EACH(member, GROUP) {
      const unsigned turn = group * GROUP + member, pixel = pixels.at[turn];
      const unsigned place = (threadIdx.x / ACROSS + turn * DOWN) * PITCH + threadIdx.x % ACROSS * CHUNK;
      const int element = (pixel == OUTSIDE ? 0 : pixel) * CHANNELS + channel;
      Terms terms[2];
      results[member] = compute(element, load<CHUNK>(staged(), place), terms);
      FOR_EACH(n, N) add_to(sums[n], pixel == OUTSIDE ? Terms{} : terms[n]);
    }
    FOR_EACH(member, GROUP) {
      const unsigned pixel = pixels.at[group * GROUP + member];
      if (pixel != OUTSIDE) keep(pixel * CHANNELS + channel, results[member]);
    }
  }
  FOR_EACH(n, N) sum_columns(sums[n], n, totals[n]);
}
