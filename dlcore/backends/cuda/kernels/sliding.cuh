// How a filter slides over an image, for the kernels of convolution.

#include "common.cuh"

// One axis. Tap t of output o reads cell o * stride - pad + t * dilation.
struct ConvDim {
  int size, out, kernel_size, stride, pad, dilation;
};

constexpr int NONE = -1;

typedef Pack<float, LANES> Floats;

// The cell that a tap of an output reads, or NONE in the padding.
__device__ inline int cell_under(ConvDim axis, int output, int tap) {
  const int cell = output * axis.stride - axis.pad + tap * axis.dilation;
  return cell >= 0 && cell < axis.size ? cell : NONE;
}

// The output that reads a cell with this tap, or NONE.
__device__ inline int output_over(ConvDim axis, int cell, int tap) {
  const int travel = cell + axis.pad - tap * axis.dilation;
  const int output = travel / axis.stride;
  return travel >= 0 && travel % axis.stride == 0 && output < axis.out ? output : NONE;
}

// Calls `visit(output pixel, tap)` for each output that reads a cell. Both are counted row by row.
template <typename Visit>
__device__ void for_each_reader(Cell cell, ConvDim rows, ConvDim columns, Visit visit) {
  for (int tap_row = 0; tap_row < rows.kernel_size; ++tap_row) {
    const int row = output_over(rows, cell.row, tap_row);
    if (row == NONE) continue;
    for (int tap_column = 0; tap_column < columns.kernel_size; ++tap_column) {
      const int column = output_over(columns, cell.column, tap_column);
      if (column == NONE) continue;
      visit((cell.image * rows.out + row) * columns.out + column, tap_row * columns.kernel_size + tap_column);
    }
  }
}
