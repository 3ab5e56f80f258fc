// Picking rows of a table by index.
//
// - An index out of range picks zeros. It is compared in 64 bits, before it is used.

#include "common.cuh"

__device__ inline bool in_range(int64 row, int rows) { return row >= 0 && row < rows; }

// One thread for each element picked.
ELEMENTWISE void gather_rows(int i, const T* table, const int64* index, int rows, int width, T* picked) {
  const int64 row = index[i / width];
  picked[i] = in_range(row, rows) ? table[row * width + i % width] : T(0);
}
