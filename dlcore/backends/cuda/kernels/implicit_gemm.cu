// The three passes of an ungrouped convolution as GEMMs that read the im2col matrix straight from the image.
//
// - Images and filters lie channels-last. Python compiles in T, CHANNELS, FILTERS, KERNEL_ROWS and
//   KERNEL_COLUMNS. The sizes of the batch and the images are arguments, so they may keep changing.
// - Blocks that read the same pixels are neighbours, so that they find them in the L2 cache.

#include "gemm.cuh"

// Along one axis, tap t at position p reads cell p * stride - pad + t * dilation.
struct KernelAxis {
  int count, stride, pad, dilation;
};

// Along one axis: the cells that are read, and the positions of the filter. Below 2^31, a division by
// `positions` is a multiplication and a shift.
struct Extent {
  int size, positions, multiplier, shift;
};

__device__ inline unsigned quotient(unsigned dividend, Extent axis) {
  return 1ull * dividend * unsigned(axis.multiplier) >> axis.shift;
}

// A row for each position in the batch, and a column for each tap and each of the image's channels.
template <typename Filter, int IMAGE_CHANNELS>
struct Im2col {
  static constexpr unsigned K_SIZE = Filter::down().count * Filter::across().count * IMAGE_CHANNELS;
  static constexpr bool IS_ALIGNED = is_whole_chunks(IMAGE_CHANNELS);

  Extent rows, columns;
  unsigned height = rows.size, width = columns.size;

  __device__ unsigned pixels(int batch) const { return batch * rows.positions * columns.positions; }

  __device__ Cell position_of(unsigned pixel) const {
    const unsigned line = quotient(pixel, columns), image = quotient(line, rows);
    return {int(image), int(line - image * rows.positions), int(pixel - line * columns.positions), 0};
  }

  __device__ Position row(unsigned pixel) const {
    constexpr KernelAxis down = Filter::down(), across = Filter::across();
    const Cell at = position_of(pixel);
    const unsigned y = unsigned(at.row) * down.stride - down.pad;
    const unsigned x = unsigned(at.column) * across.stride - across.pad;
    return {((at.image * height + y) * width + x) * IMAGE_CHANNELS, y, x};
  }

  __device__ Position column(unsigned k) const {
    constexpr KernelAxis down = Filter::down(), across = Filter::across();
    const unsigned tap = k / IMAGE_CHANNELS;
    const unsigned y = tap / across.count * down.dilation, x = tap % across.count * across.dilation;
    return {(y * width + x) * IMAGE_CHANNELS + k % IMAGE_CHANNELS, y, k < K_SIZE ? x : OUTSIDE};
  }
};

struct WholeFilter {
  static __device__ constexpr KernelAxis down() { return KERNEL_ROWS; }
  static __device__ constexpr KernelAxis across() { return KERNEL_COLUMNS; }
};

typedef Im2col<WholeFilter, CHANNELS> Patches;

// The result's tile, rounded, in shared memory. A thread takes one chunk of every DOWN-th row of it.
constexpr int PITCH = TILE_N + MMA_N, ACROSS = TILE_N / CHUNK, DOWN = THREADS / ACROSS;

__device__ inline T* staged() { return reinterpret_cast<T*>(shared_memory<SHARED_BYTES>()); }

template <typename Visit>
__device__ void for_each_chunk(Visit visit) {
  FOR_EACH(turn, TILE_M / DOWN) {
    const unsigned row = threadIdx.x / ACROSS + turn * DOWN, column = threadIdx.x % ACROSS * CHUNK;
    visit(row, column, load<CHUNK>(staged(), row * PITCH + column));
  }
}

__device__ inline void stage_tile(const Accumulators& sums) {
  __syncthreads();
  for_each_pair(sums, [&](unsigned row, unsigned column, float left, float right) {
    store(staged(), row * PITCH + column, narrowed<T>(Pack<float, 2>{left, right}));
  });
  __syncthreads();
}

// Stages the tile, so that each thread stores 16 bytes at a time. `pixel_of(row)` is the pixel of `result`
// that a row of the GEMM belongs to, or OUTSIDE.
template <int WIDTH, typename PixelOf>
__device__ void store_tile(const Accumulators& sums, unsigned first_row, unsigned first_column,
                           unsigned pixels, T* result, PixelOf pixel_of) {
  stage_tile(sums);
  for_each_chunk([&](unsigned own_row, unsigned own_column, Chunk chunk) {
    const unsigned row = first_row + own_row, column = first_column + own_column;
    if (row >= pixels || column >= WIDTH) return;
    const unsigned pixel = pixel_of(row), offset = pixel * WIDTH + column;
    if (pixel == OUTSIDE) return;
    if constexpr (is_whole_chunks(WIDTH)) {
      store(result, offset, chunk);
    } else {
      FOR_EACH(lane, CHUNK) {
        if (column + lane < WIDTH) result[offset + lane] = chunk.at[lane];
      }
    }
  });
}

constexpr int FILTER_TILES = tiles_of(FILTERS, TILE_N);

// M is the output's pixels, N the filters, and K the taps and channels.
COOPERATIVE void conv_forward(const T* x, const T* weights, int batch, Extent rows, Extent columns, T* y) {
  const unsigned first_row = blockIdx.x / FILTER_TILES * TILE_M;
  const unsigned first_column = blockIdx.x % FILTER_TILES * TILE_N;
  const Patches patches = {rows, columns};
  const Loader<Patches, true, TILE_M> a = {patches, x, patches.pixels(batch), first_row};
  const Loader<RowMajor<Patches::K_SIZE>, true, TILE_N> b = {{}, weights, FILTERS, first_column};
  Accumulators sums = {};
  multiply(sums, a, b, 0, tiles_of(Patches::K_SIZE, TILE_K));
  store_tile<FILTERS>(sums, first_row, first_column, a.rows, y, [](unsigned row) { return row; });
}

// Also gives each tile's column sums of y and of its squares, for batch norm. Rows past the last are zeros.
// Floats suffice for bfloat16 alone: where the mean dwarfs the spread, up to 256 of its squares add up exactly.
COOPERATIVE void conv_forward_with_sums(const T* x, const T* weights, int batch, Extent rows, Extent columns,
                                        T* y, double* sums, double* squares) {
  conv_forward(x, weights, batch, rows, columns, y);
  Pack<float, CHUNK> sum = {}, square = {};
  for_each_chunk([&](unsigned, unsigned, Chunk chunk) {
    const auto terms = widened(chunk);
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
__device__ constexpr int first_tap(KernelAxis axis, int phase) { return (phase + axis.pad) % axis.stride; }

__device__ constexpr KernelAxis transposed(KernelAxis axis, int phase) {
  const int count = tiles_of(axis.count - first_tap(axis, phase), axis.stride);
  return {count, 1, -((phase + axis.pad) / axis.stride), -axis.dilation};
}

// The filter of one phase of the input's gradient, which is a convolution of stride 1. As the operand B, it
// has a row for each of its taps and filters, and a column for each channel.
template <int PHASE>
struct PhaseFilter {
  static constexpr int Y = PHASE / KERNEL_COLUMNS.stride, X = PHASE % KERNEL_COLUMNS.stride;
  static __device__ constexpr KernelAxis down() { return transposed(KERNEL_ROWS, Y); }
  static __device__ constexpr KernelAxis across() { return transposed(KERNEL_COLUMNS, X); }

  static constexpr unsigned height = 1, width = CHANNELS;
  static constexpr bool IS_ALIGNED = is_whole_chunks(CHANNELS);

  static __device__ Position row(unsigned k) {
    constexpr KernelAxis rows = KERNEL_ROWS, columns = KERNEL_COLUMNS;
    constexpr unsigned TAPS_ACROSS = across().count;
    const unsigned tap = k / FILTERS;
    const unsigned y = first_tap(rows, Y) + tap / TAPS_ACROSS * rows.stride;
    const unsigned x = first_tap(columns, X) + tap % TAPS_ACROSS * columns.stride;
    return {((k % FILTERS * rows.count + y) * columns.count + x) * CHANNELS, 0, 0};
  }

  static __device__ Position column(unsigned channel) { return {channel, 0, channel}; }
};

constexpr int PHASES = KERNEL_ROWS.stride * KERNEL_COLUMNS.stride;

// Calls `run` with the filter of a phase that is known only at run time.
template <int PHASE = 0, typename Run>
__device__ void with_filter_of(int phase, Run run) {
  if constexpr (PHASE < PHASES) {
    phase == PHASE ? run(PhaseFilter<PHASE>{}) : with_filter_of<PHASE + 1>(phase, run);
  }
}

// M is the input's pixels of one phase, N the channels, and K that phase's taps and the filters. Each phase
// has the positions of the largest, and drops those that are past the input's `height` or `width`.
// `finish` takes the arguments of `store_tile`, but for its result.
template <typename Finish>
__device__ void input_grad(const T* grad, const T* weights, int batch, Extent rows, Extent columns,
                           int height, int width, Finish finish) {
  constexpr int TILES_N = tiles_of(CHANNELS, TILE_N);
  const unsigned rest = blockIdx.x / TILES_N;
  const unsigned first_row = rest / PHASES * TILE_M, first_column = blockIdx.x % TILES_N * TILE_N;
  with_filter_of(rest % PHASES, [&](auto filter) {
    typedef decltype(filter) Filter;
    typedef Im2col<Filter, FILTERS> Grads;
    const Grads grads = {rows, columns};
    Accumulators sums = {};
    if constexpr (Grads::K_SIZE > 0) {
      const Loader<Grads, true, TILE_M> a = {grads, grad, grads.pixels(batch), first_row};
      const Loader<Filter, false, TILE_N> b = {filter, weights, Grads::K_SIZE, first_column};
      multiply(sums, a, b, 0, tiles_of(Grads::K_SIZE, TILE_K));
    }
    finish(sums, first_row, first_column, grads.pixels(batch), [&](unsigned row) {
      if constexpr (PHASES == 1) return row;
      const Cell at = grads.position_of(row);
      const int y = at.row * KERNEL_ROWS.stride + Filter::Y;
      const int x = at.column * KERNEL_COLUMNS.stride + Filter::X;
      return y < height && x < width ? (at.image * height + y) * width + x : OUTSIDE;
    });
  });
}

COOPERATIVE void conv_input_grad(const T* grad, const T* weights, int batch, Extent rows, Extent columns,
                                 int height, int width, T* x_grad) {
  const auto finish = [&](const Accumulators& sums, unsigned row, unsigned column, unsigned pixels, auto of) {
    store_tile<CHANNELS>(sums, row, column, pixels, x_grad, of);
  };
  input_grad(grad, weights, batch, rows, columns, height, width, finish);
}

// M is the taps and channels, N the filters, and K the output's pixels, which are cut into parts of `steps`.
// Each part gives a whole (FILTERS, K_SIZE) gradient, and these are added later, in a fixed order.
COOPERATIVE void conv_weight_grad(const T* x, const T* grad, int batch, Extent rows, Extent columns,
                                  int steps, float* partial_sums) {
  constexpr int K_SIZE = Patches::K_SIZE, TILES_M = tiles_of(K_SIZE, TILE_M);
  const Patches patches = {rows, columns};
  const unsigned pixels = patches.pixels(batch);
  const unsigned rest = blockIdx.x / FILTER_TILES, split = rest / TILES_M;
  const unsigned first_row = rest % TILES_M * TILE_M, first_column = blockIdx.x % FILTER_TILES * TILE_N;
  const Loader<Patches, false, TILE_M> a = {patches, x, pixels, first_row};
  const Loader<RowMajor<FILTERS>, false, TILE_N> b = {{}, grad, pixels, first_column};
  Accumulators sums = {};
  multiply(sums, a, b, split * steps, (split + 1) * steps);
  const auto put = [&](unsigned k, unsigned filter, float sum) {
    if (k < K_SIZE && filter < FILTERS) partial_sums[(split * FILTERS + filter) * K_SIZE + k] = sum;
  };
  for_each_pair(sums, [&](unsigned row, unsigned column, float left, float right) {
    put(first_row + row, first_column + column, left);
    put(first_row + row, first_column + column + 1, right);
  });
}
