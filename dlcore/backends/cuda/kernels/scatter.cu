// Writes, adds or multiplies rows into a batch of tables. Python chooses which by `KIND`.
//
// - `order` sorts each table's indices, stably. So one thread finds all the updates of its element side by
//   side and applies them in order, with no atomics.
// - No thread looks for an index that is out of range, so it does nothing.

#include "common.cuh"

constexpr int SET = 0, ADD = 1, MULTIPLY = 2;

// One thread for each element of the result. If it `starts_at_zero`, it does not read `tables`.
ELEMENTWISE void scatter_rows(int i, const T* tables, bool starts_at_zero, const T* source,
                              const int64* index, const int64* order, int rows, int count, int width,
                              T* result) {
  const int row = i / width % rows, start = i / width / rows * count;
  const auto update_at = [&](int k) { return start + int(order[start + k]); };
  int low = 0, high = count;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (index[update_at(middle)] < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  T value = starts_at_zero ? T(0) : tables[i];
  for (int k = low; k < count && index[update_at(k)] == row; ++k) {
    const T update = source[update_at(k) * width + i % width];
    if constexpr (KIND == SET) value = update;
    if constexpr (KIND == ADD) value = T(Wrapping(value) + Wrapping(update));
    if constexpr (KIND == MULTIPLY) value = T(Wrapping(value) * Wrapping(update));
  }
  result[i] = value;
}
