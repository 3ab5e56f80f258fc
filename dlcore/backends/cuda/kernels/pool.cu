// Max and average pooling of channels-last images, and their gradients.
//
// - Windows come from tables, so fixed and adaptive pooling are one. None is empty or includes padding.
// - An argmax is row * width + column in its image. The first of equal cells wins, and so does any NaN.
// - Where windows span at most 16 cells each way, a `Argmax` may be a byte: the low bits of both numbers.
// - LANES is a power of two.
// - Gradients gather: a thread owns a pack of one input cell's channels, and visits the windows that may
//   hold that cell.

#include "common.cuh"

// Along one axis: the input's size, the output's, and the distance between a window's cells.
struct Axis {
  int size, out, step;
};

// For each output along an axis: its cells, and its factor in the divisor of an average.
struct Window {
  int start, stop, divisor;
};

// For each cell along an axis: the outputs whose windows may hold it. With a step of 1, they all do.
struct Cover {
  int first, stop;
};

// An axis of even size, whose window o has at most 3 cells from 2 * o - pad on.
struct Halving {
  int size, out, kernel_size, pad;
};

typedef Pack<float, LANES> Floats;

__device__ inline int next_cell(int cell, Axis axis, Window window) {
  return axis.step < window.stop - cell ? cell + axis.step : cell;
}

__device__ inline int clamped(int place, int count) {
  return place < 0 ? 0 : place < count ? place : count - 1;
}

__device__ inline int far_from(int argmax) { return sizeof(Argmax) == 1 ? argmax ^ 8 : -1; }

__device__ inline bool holds(Halving axis, int output, int cell) {
  const int tap = cell + axis.pad - 2 * output;
  return tap >= 0 && tap < axis.kernel_size;
}

__device__ inline int argmax_at(int row, int column, int width) {
  return sizeof(Argmax) == 1 ? (row & 15) << 4 | (column & 15) : row * width + column;
}

// Bfloat16 cells are compared two at a time, and each one's argmax lies in the same half of another word.
constexpr bool PAIRED = sizeof(T) == sizeof(Bfloat) && sizeof(Argmax) == 1 && LANES >= 2;

__device__ inline bool takes_over(float cell, float best) { return cell > best || is_nan(cell); }

// Ones in each half where the cell takes over.
__device__ inline unsigned takes_over(unsigned cells, unsigned best) {
#if __CUDA_ARCH__ >= 900
  unsigned greater, nan;
  asm("set.gt.u32.bf16x2 %0, %1, %2;" : "=r"(greater) : "r"(cells), "r"(best));
  asm("set.nan.u32.bf16x2 %0, %1, %1;" : "=r"(nan) : "r"(cells));
  return greater | nan;
#else
  const auto a = widened(bit_cast<Pack<Bfloat, 2>>(cells)), b = widened(bit_cast<Pack<Bfloat, 2>>(best));
  return (takes_over(a.at[0], b.at[0]) ? 0xFFFF : 0) | (takes_over(a.at[1], b.at[1]) ? 0xFFFF0000 : 0);
#endif
}

// The greatest cells so far, and where they lie.
template <bool IN_PAIRS, int N = LANES>
struct Maxima {
  Pack<T, N> best;
  Pack<int, N> argmax;

  __device__ void see(Pack<T, N> cells, int place, bool is_first) {
    FOR_EACH(lane, N) {
      if (is_first || takes_over(widened(cells.at[lane]), widened(best.at[lane]))) {
        best.at[lane] = cells.at[lane];
        argmax.at[lane] = place;
      }
    }
  }

  __device__ int argmax_of(int lane) const { return argmax.at[lane]; }
};

template <int N>
struct Maxima<true, N> {
  Pack<unsigned, N / 2> best, argmax;

  __device__ void see(Pack<T, N> cells, unsigned place, bool is_first) {
    const auto pairs = bit_cast<Pack<unsigned, N / 2>>(cells);
    FOR_EACH(k, N / 2) {
      const unsigned taken = is_first ? ~0u : takes_over(pairs.at[k], best.at[k]);
      best.at[k] = (pairs.at[k] & taken) | (best.at[k] & ~taken);
      argmax.at[k] = (place * 0x10001 & taken) | (argmax.at[k] & ~taken);
    }
  }

  __device__ int argmax_of(int lane) const { return argmax.at[lane / 2] >> lane % 2 * 16; }
};

// Python prints a pointwise formula as `cells_at`, so an activation that is only pooled never reaches memory.
// Every window takes `kernel_height` x `kernel_width` turns, so that loops unroll and their loads overlap.
// A smaller one repeats its last row and column, which changes nothing.
template <int UNROLL, typename Result, typename Cells>
__device__ void max_pool(int i, Axis rows, Axis columns, int channels, int kernel_height, int kernel_width,
                         const Window* row_windows, const Window* column_windows, Result* y,
                         Argmax* indices, Cells cells_at) {
  const Cell output = cell_at(i * LANES, rows.out, columns.out, channels);
  const Window down = row_windows[output.row], across = column_windows[output.column];
  const int plane = output.image * rows.size * columns.size * channels + output.channel;

  Maxima<PAIRED> maxima = {};
#pragma unroll UNROLL
  for (int m = 0, row = down.start; m < kernel_height; ++m) {
#pragma unroll UNROLL
    for (int n = 0, column = across.start; n < kernel_width; ++n) {
      const auto cells = cells_at(plane + (row * columns.size + column) * channels);
      maxima.see(cells, argmax_at(row, column, columns.size), m == 0 && n == 0);
      column = next_cell(column, columns, across);
    }
    row = next_cell(row, rows, down);
  }
  Pack<Argmax, LANES> stored;
  FOR_EACH(lane, LANES) stored.at[lane] = maxima.argmax_of(lane);
  const auto best = bit_cast<Pack<T, LANES>>(maxima.best);
  if constexpr (sizeof(Result) == sizeof(T)) store(y, i * LANES, best);
  else store(y, i * LANES, narrowed<Result>(best));
  store(indices, i * LANES, stored);
}

// Adds one window's gradient, in the lanes where it was won by the cell `own`. Bytes are tested inside their
// words, where they need neither an instruction to extract them nor a register each.
__device__ inline void add_share(Floats& sum, const T* grad, const Argmax* indices, int output, int own) {
  const Floats share = widened(load<LANES>(grad, output));
  if constexpr (sizeof(Argmax) == 1 && LANES >= 4) {
    const auto words = load<(LANES + 3) / 4>(reinterpret_cast<const unsigned*>(&indices[output]), 0);
    FOR_EACH(lane, LANES) {
      const unsigned differences = words.at[lane / 4] ^ own * 0x01010101u;
      if (!(differences & 0xFFu << lane % 4 * 8)) sum.at[lane] += share.at[lane];
    }
  } else {
    const Pack<Argmax, LANES> argmax = load<LANES>(indices, output);
    FOR_EACH(lane, LANES) sum.at[lane] += argmax.at[lane] == own ? share.at[lane] : 0.0f;
  }
}

ELEMENTWISE Floats max_pool_grad(int i, const T* grad, const Argmax* indices, Axis rows, Axis columns,
                                 int channels, const Cover* row_covers, const Cover* column_covers) {
  const Cell cell = cell_at(i * LANES, rows.size, columns.size, channels);
  const Cover down = row_covers[cell.row], across = column_covers[cell.column];
  const int own = argmax_at(cell.row, cell.column, columns.size);

  Floats sum = {};
  ROLLED for (int row = down.first; row < down.stop; ++row) {
    ROLLED for (int column = across.first; column < across.stop; ++column) {
      const int output = ((cell.image * rows.out + row) * columns.out + column) * channels + cell.channel;
      add_share(sum, grad, indices, output, own);
    }
  }
  return sum;
}

// The same for windows in steps of 2, where a thread takes 2 x 2 cells and this one is their `member`. The
// compiler then knows which windows hold each cell, and loads a window once for all four.
ELEMENTWISE Floats halving_max_pool_grad(int i, int member, const T* grad, const Argmax* indices,
                                         Halving rows, Halving columns, int channels) {
  const int down = member / 2, across = member % 2;
  const int first = i * LANES - (down * columns.size + across) * channels;
  const Cell corner = cell_at(first, rows.size, columns.size, channels);
  const int own = argmax_at(corner.row + down, corner.column + across, columns.size);

  Floats sum = {};
  FOR_EACH(m, 3) FOR_EACH(n, 3) {
    if (!holds(rows, m - 1, down) || !holds(columns, n - 1, across)) continue;
    const int row = corner.row / 2 + m - 1, column = corner.column / 2 + n - 1;
    // Beyond the edge, the nearest window stands in, and is asked for a cell that it does not hold.
    const int near_row = clamped(row, rows.out), near_column = clamped(column, columns.out);
    const int pixel = (corner.image * rows.out + near_row) * columns.out + near_column;
    const bool is_window = near_row == row && near_column == column;
    add_share(sum, grad, indices, pixel * channels + corner.channel, is_window ? own : far_from(own));
  }
  return sum;
}

ELEMENTWISE Floats avg_pool(int i, const T* x, Axis rows, Axis columns, int channels,
                            const Window* row_windows, const Window* column_windows) {
  const Cell output = cell_at(i * LANES, rows.out, columns.out, channels);
  const Window down = row_windows[output.row], across = column_windows[output.column];
  const int plane = output.image * rows.size * columns.size * channels + output.channel;

  Floats sum = {};
  for (int row = down.start; row < down.stop; ++row) {
    Floats row_sum = {};  // Row by row, so that the average of a whole image does not drift.
    for (int column = across.start; column < across.stop; ++column) {
      add_to(row_sum, widened(load<LANES>(x, plane + (row * columns.size + column) * channels)));
    }
    add_to(sum, row_sum);
  }
  FOR_EACH(lane, LANES) sum.at[lane] /= float(down.divisor) * across.divisor;
  return sum;
}

ELEMENTWISE Floats avg_pool_grad(int i, const T* grad, Axis rows, Axis columns, int channels,
                                 const Window* row_windows, const Window* column_windows,
                                 const Cover* row_covers, const Cover* column_covers) {
  const Cell cell = cell_at(i * LANES, rows.size, columns.size, channels);
  const Cover down = row_covers[cell.row], across = column_covers[cell.column];

  Floats sum = {};
  ROLLED for (int row = down.first; row < down.stop; ++row) {
    ROLLED for (int column = across.first; column < across.stop; ++column) {
      const int output = ((cell.image * rows.out + row) * columns.out + column) * channels + cell.channel;
      const Floats share = widened(load<LANES>(grad, output));
      const float divisor = float(row_windows[row].divisor) * column_windows[column].divisor;
      FOR_EACH(lane, LANES) sum.at[lane] += share.at[lane] / divisor;
    }
  }
  return sum;
}
