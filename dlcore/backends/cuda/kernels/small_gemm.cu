// A small bfloat16 GEMM on tensor cores, which can be a stage of a merged launch.
//
// - A block takes 128 rows of a strip of 32 columns. So with up to 128 rows it owns whole columns, and the
//   bias, batch norm and activation that follow need only a barrier.
// - Fragments come straight from global memory, so there is no shared memory and no barrier.
// - mma's rows, columns and terms may stand for any of the matrices', if both operands agree. Each thread
//   takes neighbours: 2 rows of A and 4 columns of B, by 8 terms.
// - A_LANES, B_LANES and C_LANES neighbours in memory are aligned, and all inside or all outside.

#include "common.cuh"
#include "ptx.cuh"

constexpr int ROWS = 2, COLUMNS = 4, TERMS = 8;
constexpr int TILE_M = 128, TILE_N = 32, TILE_K = 32;

// The rows of A or the columns of B: `count` lines of terms. The lines, or else the terms, lie `stride` apart.
struct Operand {
  int offset, stride, count;
};

// Loads LINES lines by TERMS terms, two to a word, with zeros past the operand's edges.
template <int LINES, bool K_MAJOR, int LANES>
__device__ auto fragment(const Bfloat* array, Operand operand, int k, int first_line, int first_term) {
  Pack<Pack<Bfloat, TERMS>, LINES> lines;
  FOR_EACH(line, (K_MAJOR ? LINES : LINES / LANES)) FOR_EACH(term, (K_MAJOR ? TERMS / LANES : TERMS)) {
    const int own_line = K_MAJOR ? line : line * LANES, own_term = K_MAJOR ? term * LANES : term;
    const int across = first_line + own_line, along = first_term + own_term;
    Pack<Bfloat, LANES> pack = {};
    if (across < operand.count && along < k) {
      const int element = K_MAJOR ? across * operand.stride + along : along * operand.stride + across;
      pack = load<LANES>(array, operand.offset + element);
    }
    FOR_EACH(lane, LANES) {
      (K_MAJOR ? lines.at[line].at[own_term + lane] : lines.at[own_line + lane].at[term]) = pack.at[lane];
    }
  }
  return bit_cast<Pack<Pack<unsigned, TERMS / 2>, LINES>>(lines);
}

COOPERATIVE void small_gemm(const T* a, Operand rows, const T* b, Operand columns, int k, int this_block,
                            float* c) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  const int strips = ceil_div(columns.count, TILE_N), group = threadIdx.x / 4, member = threadIdx.x % 4;
  const int row = this_block / strips * TILE_M + group * ROWS, strip = this_block % strips * TILE_N;
  const int column = strip + group % 8 * COLUMNS;
  float sums[COLUMNS][4] = {};
  ROLLED for (int first = 0; first < k; first += IN_FLIGHT * TILE_K) {
    Pack<Pack<unsigned, TERMS / 2>, ROWS> from_a[IN_FLIGHT];
    Pack<Pack<unsigned, TERMS / 2>, COLUMNS> from_b[IN_FLIGHT];
    FOR_EACH(step, IN_FLIGHT) {
      const int term = first + step * TILE_K + member * TERMS;
      from_a[step] = fragment<ROWS, A_K_MAJOR, A_LANES>(a, rows, k, row, term);
      from_b[step] = fragment<COLUMNS, B_K_MAJOR, B_LANES>(b, columns, k, column, term);
    }
    FOR_EACH(step, IN_FLIGHT) FOR_EACH(half, 2) {
      const auto &upper = from_a[step].at[0].at, &lower = from_a[step].at[1].at;
      const int word = half * 2;
      unsigned left[4] = {upper[word], lower[word], upper[word + 1], lower[word + 1]};
      FOR_EACH(n, COLUMNS) mma(sums[n], left, from_b[step].at[n].at[word], from_b[step].at[n].at[word + 1]);
    }
  }
  // A thread has the sums for the columns that two neighbouring groups loaded.
  FOR_EACH(own_row, ROWS) FOR_EACH(side, 2) FOR_EACH(part, COLUMNS / C_LANES) {
    const int y = row + own_row, x = strip + (member * 2 + side) * COLUMNS + part * C_LANES;
    Pack<float, C_LANES> pack;
    FOR_EACH(lane, C_LANES) pack.at[lane] = sums[part * C_LANES + lane][own_row * 2 + side];
    if (y < rows.count && x < columns.count) store(c, y * columns.count + x, pack);
  }
#endif
}
