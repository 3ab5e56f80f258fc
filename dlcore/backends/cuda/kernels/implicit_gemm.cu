// The three passes of an ungrouped convolution as GEMMs that read the im2col matrix straight from the image.
//
// - Images and filters lie channels-last, in bfloat16. Python compiles in CHANNELS, FILTERS and the
//   `Slide`s ROW_SLIDE and COLUMN_SLIDE, so that no division is by a variable. The batch size is an argument.
// - Blocks that read the same pixels are neighbours, so that they find them in the L2 cache.

#include "gemm.cuh"
#include "sliding.cuh"

// Along one axis of an image of `size` cells, tap t of position p reads cell p * step + start + t * dilation.
struct Gather {
  int size, positions, taps, step, start, dilation;
};

// A row for each position in the batch, and a column for each tap and channel.
template <typename Axes, int DEEP>
struct Im2col {
  static constexpr unsigned HEIGHT = Axes::down().size, WIDTH = Axes::across().size;
  static constexpr unsigned POSITIONS = Axes::down().positions * Axes::across().positions;
  static constexpr unsigned DEPTH = Axes::down().taps * Axes::across().taps * DEEP;
  static constexpr bool IS_ALIGNED = is_whole_chunks(DEEP);

  static __device__ Position row(unsigned pixel) {
    constexpr Gather down = Axes::down(), across = Axes::across();
    const unsigned line = pixel / across.positions, image = line / down.positions;
    const unsigned y = line % down.positions * down.step + down.start;
    const unsigned x = pixel % across.positions * across.step + across.start;
    return {((image * HEIGHT + y) * WIDTH + x) * DEEP, y, x};
  }

  static __device__ Position column(unsigned k) {
    constexpr Gather down = Axes::down(), across = Axes::across();
    const unsigned tap = k / DEEP;
    const unsigned y = tap / across.taps * down.dilation, x = tap % across.taps * across.dilation;
    return {(y * WIDTH + x) * DEEP + k % DEEP, y, k < DEPTH ? x : OUTSIDE};
  }
};

__device__ constexpr Gather forward(Slide axis) {
  return {axis.size, axis.out, axis.taps, axis.stride, -axis.pad, axis.dilation};
}

struct ForwardAxes {
  static __device__ constexpr Gather down() { return forward(ROW_SLIDE); }
  static __device__ constexpr Gather across() { return forward(COLUMN_SLIDE); }
};

typedef Im2col<ForwardAxes, CHANNELS> Patches;

// The result's tile, rounded, in shared memory. A thread takes one chunk of every DOWN-th row of it.
constexpr int PITCH = TILE_N + CHUNK, ACROSS = TILE_N / CHUNK, DOWN = THREADS / ACROSS;

__device__ inline Bfloat* staged() { return reinterpret_cast<Bfloat*>(shared_memory<SHARED_BYTES>()); }

template <typename Visit>
__device__ void for_each_chunk(Visit visit) {
  FOR_EACH(turn, TILE_M / DOWN) {
    const unsigned row = threadIdx.x / ACROSS + turn * DOWN, column = threadIdx.x % ACROSS * CHUNK;
    visit(row, column, load<CHUNK>(staged(), row * PITCH + column));
  }
}

// Stages the tile, so that each thread stores 16 bytes at a time. `offset_of(row)` is where a row of the
// whole (pixels, WIDTH) result starts.
template <int WIDTH, typename OffsetOf>
__device__ void store_tile(const Accumulators& sums, unsigned first_row, unsigned first_column,
                           unsigned pixels, Bfloat* result, OffsetOf offset_of) {
  __syncthreads();
  for_each_pair(sums, [&](unsigned row, unsigned column, float left, float right) {
    store(staged(), row * PITCH + column, narrowed<Bfloat>(Pack<float, 2>{left, right}));
  });
  __syncthreads();
  for_each_chunk([&](unsigned own_row, unsigned own_column, Chunk chunk) {
    const unsigned row = first_row + own_row, column = first_column + own_column;
    if (row >= pixels || column >= WIDTH) return;
    if constexpr (is_whole_chunks(WIDTH)) {
      store(result, offset_of(row) + column, chunk);
    } else {
      FOR_EACH(lane, CHUNK) {
        if (column + lane < WIDTH) result[offset_of(row) + column + lane] = chunk.at[lane];
      }
    }
  });
}

constexpr int FILTER_TILES = tiles_of(FILTERS, TILE_N);

// M is the output's pixels, N the filters, and K the taps and channels.
COOPERATIVE void conv_forward(const T* x, const T* weights, int batch, T* y) {
  const unsigned first_row = blockIdx.x / FILTER_TILES * TILE_M;
  const unsigned first_column = blockIdx.x % FILTER_TILES * TILE_N;
  const Tile<Patches, true, TILE_M> a = {x, batch * Patches::POSITIONS, first_row};
  const Tile<RowMajor<Patches::DEPTH>, true, TILE_N> b = {weights, FILTERS, first_column};
  Accumulators sums = {};
  multiply(sums, a, b, 0, tiles_of(Patches::DEPTH, TILE_K));
  store_tile<FILTERS>(sums, first_row, first_column, a.rows, y, [](unsigned row) { return row * FILTERS; });
}

// Also gives each tile's column sums of y and of its squares, for batch norm. Rows past the last are zeros.
// Floats do within a tile: where the mean dwarfs the spread, up to 256 squares of bfloat16 add up exactly.
COOPERATIVE void conv_forward_with_sums(const T* x, const T* weights, int batch, T* y, double* sums,
                                        double* squares) {
  conv_forward(x, weights, batch, y);
  Floats sum = {}, square = {};
  for_each_chunk([&](unsigned, unsigned, Chunk chunk) {
    const Floats terms = widened(chunk);
    add_to(sum, terms);
    FOR_EACH(lane, CHUNK) square.at[lane] += terms.at[lane] * terms.at[lane];
  });
  float* partial = reinterpret_cast<float*>(&staged()[TILE_M * PITCH]);  // (2, DOWN, TILE_N)
  store(partial, threadIdx.x * CHUNK, sum);
  store(partial, (THREADS + threadIdx.x) * CHUNK, square);
  __syncthreads();
  for (unsigned line = threadIdx.x; line < 2 * TILE_N; line += THREADS) {
    const unsigned is_square = line / TILE_N, column = line % TILE_N;
    float total = 0;
    FOR_EACH(row, DOWN) total += partial[(is_square * DOWN + row) * TILE_N + column];
    const unsigned filter = blockIdx.x % FILTER_TILES * TILE_N + column;
    if (filter < FILTERS) (is_square ? squares : sums)[blockIdx.x / FILTER_TILES * FILTERS + filter] = total;
  }
}

// The input's cells that are `phase` past a multiple of the stride are all read by the same taps: every
// stride-th, from this one on. A strided axis is not dilated.
__device__ constexpr int first_tap(Slide axis, int phase) { return (phase + axis.pad) % axis.stride; }

__device__ constexpr Gather backward(Slide axis, int phase) {
  const int first = first_tap(axis, phase);
  const int positions = tiles_of(axis.size - phase, axis.stride);
  const int taps = tiles_of(axis.taps - first, axis.stride);
  return {axis.out, positions, taps, 1, (phase + axis.pad) / axis.stride, -axis.dilation};
}

// One phase of the input's gradient, which is a convolution of stride 1. It is also the operand B.
template <int PHASE>
struct Phase {
  static constexpr int Y = PHASE / COLUMN_SLIDE.stride, X = PHASE % COLUMN_SLIDE.stride;
  static __device__ constexpr Gather down() { return backward(ROW_SLIDE, Y); }
  static __device__ constexpr Gather across() { return backward(COLUMN_SLIDE, X); }

  static constexpr unsigned HEIGHT = 1, WIDTH = CHANNELS;
  static constexpr bool IS_ALIGNED = is_whole_chunks(CHANNELS);

  static __device__ Position row(unsigned k) {
    constexpr Slide rows = ROW_SLIDE, columns = COLUMN_SLIDE;
    constexpr unsigned TAPS_ACROSS = across().taps;
    const unsigned tap = k / FILTERS;
    const unsigned y = first_tap(rows, Y) + tap / TAPS_ACROSS * rows.stride;
    const unsigned x = first_tap(columns, X) + tap % TAPS_ACROSS * columns.stride;
    return {((k % FILTERS * rows.taps + y) * columns.taps + x) * CHANNELS, 0, 0};
  }

  static __device__ Position column(unsigned channel) { return {channel, 0, channel}; }

  static __device__ unsigned offset_of(unsigned pixel) {
    constexpr Slide rows = ROW_SLIDE, columns = COLUMN_SLIDE;
    constexpr unsigned LINES = down().positions, LENGTH = across().positions;
    const unsigned line = pixel / LENGTH;
    const unsigned y = line % LINES * rows.stride + Y, x = pixel % LENGTH * columns.stride + X;
    return ((line / LINES * rows.size + y) * columns.size + x) * CHANNELS;
  }
};

constexpr int PHASES = ROW_SLIDE.stride * COLUMN_SLIDE.stride;

template <int PHASE>
__device__ void input_grad_from(int phase, unsigned first_row, unsigned first_column, const T* grad,
                                const T* weights, int batch, T* x_grad) {
  if constexpr (PHASE < PHASES) {
    if (phase != PHASE) {
      return input_grad_from<PHASE + 1>(phase, first_row, first_column, grad, weights, batch, x_grad);
    }
    typedef Im2col<Phase<PHASE>, FILTERS> Grads;
    const unsigned pixels = batch * Grads::POSITIONS;
    Accumulators sums = {};
    if constexpr (Grads::DEPTH > 0) {
      const Tile<Grads, true, TILE_M> a = {grad, pixels, first_row};
      const Tile<Phase<PHASE>, false, TILE_N> b = {weights, Grads::DEPTH, first_column};
      multiply(sums, a, b, 0, tiles_of(Grads::DEPTH, TILE_K));
    }
    store_tile<CHANNELS>(sums, first_row, first_column, pixels, x_grad, [](unsigned row) {
      return PHASES == 1 ? row * CHANNELS : Phase<PHASE>::offset_of(row);
    });
  }
}

// M is the input's pixels of one phase, N the channels, and K that phase's taps and the filters.
COOPERATIVE void conv_input_grad(const T* grad, const T* weights, int batch, T* x_grad) {
  constexpr int TILES_N = tiles_of(CHANNELS, TILE_N);
  const unsigned rest = blockIdx.x / TILES_N, first_column = blockIdx.x % TILES_N * TILE_N;
  input_grad_from<0>(rest % PHASES, rest / PHASES * TILE_M, first_column, grad, weights, batch, x_grad);
}

// M is the taps and channels, N the filters, and K the output's pixels, which are cut into parts of `steps`.
// Each part gives a whole (FILTERS, depth) gradient, and these are added later, in a fixed order.
COOPERATIVE void conv_weight_grad(const T* x, const T* grad, int batch, int steps, float* partial_sums) {
  constexpr int DEPTH = Patches::DEPTH, TILES_M = tiles_of(DEPTH, TILE_M);
  const unsigned pixels = batch * Patches::POSITIONS;
  const unsigned rest = blockIdx.x / FILTER_TILES, split = rest / TILES_M;
  const unsigned first_row = rest % TILES_M * TILE_M, first_column = blockIdx.x % FILTER_TILES * TILE_N;
  const Tile<Patches, false, TILE_M> a = {x, pixels, first_row};
  const Tile<RowMajor<FILTERS>, false, TILE_N> b = {grad, pixels, first_column};
  Accumulators sums = {};
  multiply(sums, a, b, split * steps, (split + 1) * steps);
  const auto put = [&](unsigned k, unsigned filter, float sum) {
    if (k < DEPTH && filter < FILTERS) partial_sums[(split * FILTERS + filter) * DEPTH + k] = sum;
  };
  for_each_pair(sums, [&](unsigned row, unsigned column, float left, float right) {
    put(first_row + row, first_column + column, left);
    put(first_row + row, first_column + column + 1, right);
  });
}
