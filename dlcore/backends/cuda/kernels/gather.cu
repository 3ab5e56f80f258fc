// Picking rows of a table by index, and adding rows back into one.
//
// - An index out of range picks zeros and adds nothing. It is compared in 64 bits, before it is used.
// - Rows with one index are added in their order. They are linked into a chain, and the thread at its
//   head walks it, so repeated indices need no atomics.

#include "common.cuh"

constexpr int END = -1;

__device__ inline bool in_range(int64 row, int rows) { return row >= 0 && row < rows; }

// One thread for each element picked.
ELEMENTWISE void gather_rows(int i, const T* table, const int64* index, int rows, int width, T* picked) {
  const int64 row = index[i / width];
  picked[i] = in_range(row, rows) ? table[row * width + i % width] : T(0);
}

// One thread for each index: finds the next place with the same index, and whether there is none before.
ELEMENTWISE void link_repeats(int i, const int64* index, int count, int* next, bool* is_head) {
  int later = i + 1, earlier = i - 1;
  while (later < count && index[later] != index[i]) ++later;
  while (earlier >= 0 && index[earlier] != index[i]) --earlier;
  next[i] = later < count ? later : END;
  is_head[i] = earlier < 0;
}

// One thread for each element to add. `table` starts as zeros.
ELEMENTWISE void add_chains(int i, const T* addends, const int64* index, const int* next, const bool* is_head,
                            int rows, int width, T* table) {
  const int head = i / width, column = i % width;
  if (!is_head[head] || !in_range(index[head], rows)) return;
  T sum = 0;
  for (int link = head; link != END; link = next[link]) sum += addends[link * width + column];
  table[index[head] * width + column] = sum;
}
