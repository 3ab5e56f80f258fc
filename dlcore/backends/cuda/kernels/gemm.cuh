// The main loop of a GEMM on tensor cores: one block sums a TILE_M x TILE_N tile of A @ B in float.
//
// - The elements are T: bfloat16, or floats, which are rounded to tf32 on their way to the tensor cores.
// - An operand is any matrix whose element lies at the sum of a row's offset and a column's, such as an
//   image's im2col matrix. It is K-major if its columns run along K, and otherwise MN-major.
// - Tiles pass through STAGES buffers in shared memory, as panels with swizzled rows of 128 bytes.
//   mma.sync reads them through ldmatrix. With WGMMA, Hopper's tensor cores read bfloat16 in place.
// - Python chooses the tile, WARPS_M x WARPS_N warps, and IN_FLIGHT: how many steps of wgmma may still run
//   while the next is issued.

#include "common.cuh"
#include "ptx.cuh"

constexpr int WARP = 32, THREADS = WARPS_M * WARPS_N * WARP;
constexpr bool IS_TF32 = sizeof(T) == sizeof(float);
constexpr int CHUNK = IS_TF32 ? 4 : 8;  // the elements in 16 bytes
constexpr int PANEL_CHUNKS = 8, PANEL = PANEL_CHUNKS * CHUNK, ROW_BYTES = 128;
constexpr int TILE_K = PANEL, MMA_M = 16, MMA_N = 8, MMA_K = IS_TF32 ? 8 : 16;
constexpr int MMAS_M = TILE_M / WARPS_M / MMA_M, MMAS_N = TILE_N / WARPS_N / MMA_N;

__device__ constexpr int tiles_of(int size, int tile) { return (size + tile - 1) / tile; }

__device__ constexpr bool is_whole_chunks(int size) { return size % CHUNK == 0; }

typedef Pack<T, CHUNK> Chunk;
typedef float Accumulators[MMAS_M][MMAS_N][4];

// What a row or a column adds to an element's offset, and to its coordinates. Each term may wrap round.
struct Position {
  unsigned offset, y, x;
};

// Far outside any image, whatever is added to it.
constexpr unsigned OUTSIDE = 1u << 31;

// An operand has `row` and `column`, and is zero where the coordinates pass its height or width. If it
// IS_ALIGNED, the elements of each chunk are neighbours in memory, and are all inside or all outside.
template <typename Operand>
__device__ bool is_inside(const Operand& operand, Position row, Position column) {
  return row.y + column.y < operand.height && row.x + column.x < operand.width;
}

template <int COLUMNS>
struct RowMajor {
  static constexpr unsigned height = 1, width = COLUMNS;
  static constexpr bool IS_ALIGNED = is_whole_chunks(COLUMNS);
  static __device__ Position row(unsigned index) { return {index * COLUMNS, 0, 0}; }
  static __device__ Position column(unsigned index) { return {index, 0, index}; }
};

// A chunk's place in a panel. The swizzle spreads what a warp reads at once over all the banks: one chunk of
// eight rows for ldmatrix, or two neighbouring chunks of four rows if it reads BY_WORDS.
template <bool BY_WORDS = false>
__device__ unsigned swizzled(unsigned row, unsigned chunk) {
  return row * ROW_BYTES + (chunk ^ (BY_WORDS ? (row & 1) << 2 | (row & 2) : row % 8)) * sizeof(Chunk);
}

// Brings an operand to shared memory and addresses it there: SIZE rows of A or columns of B, by TILE_K.
template <typename Operand, bool K_MAJOR, int SIZE>
struct Loader {
  static constexpr bool IS_K_MAJOR = K_MAJOR;
  static constexpr bool BY_WORDS = IS_TF32 && !K_MAJOR;  // ldmatrix can transpose only 16-bit elements.
  static constexpr int ROWS = K_MAJOR ? SIZE : TILE_K, COLUMNS = K_MAJOR ? TILE_K : SIZE;
  static constexpr int PANELS = tiles_of(COLUMNS, PANEL), PANEL_BYTES = ROWS * ROW_BYTES;
  static constexpr int BYTES = PANELS * PANEL_BYTES;

  Operand operand;
  const T* array;
  unsigned rows;   // of the operand, which is zero past them
  unsigned first;  // along M or N

  // Queues the copy of one step along K.
  __device__ void fetch(char* buffer, unsigned step) const {
    constexpr int ACROSS = COLUMNS < PANEL ? COLUMNS / CHUNK : PANEL_CHUNKS, DOWN = THREADS / ACROSS;
    const unsigned first_row = K_MAJOR ? first : step * TILE_K;
    const unsigned first_column = K_MAJOR ? step * TILE_K : first;
    const unsigned chunk = threadIdx.x % ACROSS, own_row = threadIdx.x / ACROSS;
    if (DOWN > ROWS && own_row >= ROWS) return;
    char* own = buffer + swizzled<BY_WORDS>(own_row, chunk);
    FOR_EACH(turn, tiles_of(ROWS, DOWN)) {
      const unsigned index = first_row + own_row + turn * DOWN;
      Position row = operand.row(index);
      if (index >= rows) row.y = OUTSIDE;
      FOR_EACH(panel, PANELS) {
        char* target = own + panel * PANEL_BYTES + turn * DOWN * ROW_BYTES;
        fetch_chunk(target, row, first_column + panel * PANEL + chunk * CHUNK);
      }
    }
  }

  __device__ void fetch_chunk(char* target, Position row, unsigned first_column) const {
    if constexpr (Operand::IS_ALIGNED) {
      const Position column = operand.column(first_column);
      const unsigned offset = row.offset + column.offset;
      cp_async(shared_address(target), &array[offset], is_inside(operand, row, column));
    } else {
      Chunk chunk;
      FOR_EACH(lane, CHUNK) {
        const Position column = operand.column(first_column + lane);
        chunk.at[lane] = is_inside(operand, row, column) ? array[row.offset + column.offset] : 0;
      }
      *reinterpret_cast<Chunk*>(target) = chunk;
    }
  }

  // The address of the chunk that holds an element.
  static __device__ unsigned chunk_at(unsigned buffer, unsigned mn, unsigned k) {
    if constexpr (K_MAJOR) return buffer + swizzled(mn, k / CHUNK);
    return buffer + mn / PANEL * PANEL_BYTES + swizzled<BY_WORDS>(k, mn % PANEL / CHUNK);
  }

  // The address for ldmatrix of a row of the matrix that starts at `mn` and `k`.
  static __device__ unsigned matrix_row(unsigned buffer, unsigned mn, unsigned k, unsigned row) {
    return K_MAJOR ? chunk_at(buffer, mn + row, k) : chunk_at(buffer, mn, k + row);
  }

  // Loads 16 x MMA_K elements from `mn` and `k` on, as a word of each of four matrices of 8 x CHUNK. The
  // second matrix is the first's neighbour along M for A, and along K for B.
  template <bool IS_A>
  static __device__ void load_fragments(unsigned (&x)[4], unsigned buffer, unsigned mn, unsigned k) {
    const unsigned lane = threadIdx.x % WARP;
    const auto mn_of = [&](unsigned matrix) { return mn + (matrix >> !IS_A & 1) * 8; };
    const auto k_of = [&](unsigned matrix) { return k + (matrix >> IS_A & 1) * CHUNK; };
    if constexpr (BY_WORDS) {
      FOR_EACH(matrix, 4) {
        const unsigned chunk = chunk_at(buffer, mn_of(matrix) + lane / 4, k_of(matrix) + lane % 4);
        x[matrix] = ld_shared(chunk + (lane & 12));
      }
    } else {  // Each eight lanes address the rows of one matrix.
      ldmatrix<!K_MAJOR>(x, matrix_row(buffer, mn_of(lane / 8), k_of(lane / 8), lane % 8));
    }
    if constexpr (IS_TF32) FOR_EACH(matrix, 4) x[matrix] = to_tf32(x[matrix]);
  }

  // The descriptor for wgmma of the matrix that starts there. `mn` is a whole number of panels.
  static __device__ unsigned long long descriptor(unsigned buffer, unsigned mn, unsigned k) {
    constexpr unsigned long long SWIZZLE_128 = 1;
    constexpr unsigned long long STRIDE = 8 * ROW_BYTES, LEADING = K_MAJOR ? 16 : PANEL_BYTES;
    const unsigned start = buffer + mn * ROW_BYTES + k * (K_MAJOR ? sizeof(Bfloat) : ROW_BYTES);
    return SWIZZLE_128 << 62 | STRIDE >> 4 << 32 | LEADING >> 4 << 16 | start >> 4;
  }
};

// Warps take the tile's rows in turn, 16 at a time, which is also how wgmma deals them to a warpgroup.
__device__ inline unsigned warp_row(int m) { return (m * WARPS_M + threadIdx.x / WARP % WARPS_M) * MMA_M; }

__device__ inline unsigned warp_column(int n) {
  return (threadIdx.x / WARP / WARPS_M * MMAS_N + n) * MMA_N;
}

// Calls `visit(row, column, left, right)` for each two neighbours in a row of the tile that the thread holds.
template <typename Visit>
__device__ void for_each_pair(const Accumulators& sums, Visit visit) {
  const unsigned lane = threadIdx.x % WARP;
  FOR_EACH(m, MMAS_M) FOR_EACH(half, 2) FOR_EACH(n, MMAS_N) {
    const unsigned row = warp_row(m) + half * 8 + lane / 4, column = warp_column(n) + lane % 4 * 2;
    visit(row, column, sums[m][n][half * 2], sums[m][n][half * 2 + 1]);
  }
}

template <typename A, typename B>
__device__ void multiply_by_mma(Accumulators& sums, unsigned a, unsigned b) {
  const auto product = [](auto&... operands) { IS_TF32 ? mma_tf32(operands...) : mma(operands...); };
  FOR_EACH(slice, TILE_K / MMA_K) {
    const unsigned k = slice * MMA_K;
    unsigned from_a[MMAS_M][4], from_b[4];
    FOR_EACH(m, MMAS_M) A::template load_fragments<true>(from_a[m], a, warp_row(m), k);
    FOR_EACH(pair, MMAS_N / 2) {
      B::template load_fragments<false>(from_b, b, warp_column(pair * 2), k);
      FOR_EACH(m, MMAS_M) {
        product(sums[m][pair * 2], from_a[m], from_b[0], from_b[1]);
        product(sums[m][pair * 2 + 1], from_a[m], from_b[2], from_b[3]);
      }
    }
  }
}

__device__ inline void pin(Accumulators& sums) {
  FOR_EACH(m, MMAS_M) FOR_EACH(n, MMAS_N) FOR_EACH(k, 4) pin(sums[m][n][k]);
}

template <typename A, typename B>
__device__ void multiply_by_wgmma(Accumulators& sums, unsigned a, unsigned b) {
  const unsigned warpgroup_row = threadIdx.x / (4 * WARP) * 4 * MMA_M;
  wgmma_fence();
  FOR_EACH(slice, TILE_K / MMA_K) FOR_EACH(m, MMAS_M) {
    const unsigned k = slice * MMA_K, row = m * WARPS_M * MMA_M + warpgroup_row;
    wgmma<!A::IS_K_MAJOR, !B::IS_K_MAJOR>(sums[m], A::descriptor(a, row, k), B::descriptor(b, 0, k));
  }
  wgmma_commit();
}

// Adds steps `first` to `stop` along K to `sums`. Other warps may still read shared memory when it returns.
template <typename A, typename B>
__device__ void multiply(Accumulators& sums, A a, B b, unsigned first, unsigned stop) {
  // A buffer is filled again only after a barrier that follows the end of the products that read it.
  constexpr int AHEAD = STAGES - 1 - IN_FLIGHT, STAGE_BYTES = A::BYTES + B::BYTES;
  char* buffers = shared_memory<SHARED_BYTES>();
  const auto fetch = [&](unsigned step, unsigned stage) {
    if (step < stop) {
      a.fetch(buffers + stage * STAGE_BYTES, step);
      b.fetch(buffers + stage * STAGE_BYTES + A::BYTES, step);
    }
    cp_async_commit();
  };
  const auto next = [](unsigned stage) { return stage + 1 == STAGES ? 0 : stage + 1; };

  FOR_EACH(stage, AHEAD) fetch(first + stage, stage);
  if constexpr (WGMMA) pin(sums);
  unsigned reading = 0, filling = AHEAD;
  ROLLED for (unsigned step = first; step < stop; ++step) {
    cp_async_wait<AHEAD - 1>();
    if constexpr (WGMMA) fence_proxy_async();
    __syncthreads();
    const unsigned from_a = shared_address(buffers) + reading * STAGE_BYTES, from_b = from_a + A::BYTES;
    if constexpr (WGMMA) {
      multiply_by_wgmma<A, B>(sums, from_a, from_b);
      fetch(step + AHEAD, filling);
      wgmma_wait<IN_FLIGHT>();
    } else {
      fetch(step + AHEAD, filling);
      multiply_by_mma<A, B>(sums, from_a, from_b);
    }
    reading = next(reading), filling = next(filling);
  }
  if constexpr (WGMMA) wgmma_wait<0>(), pin(sums);
}
