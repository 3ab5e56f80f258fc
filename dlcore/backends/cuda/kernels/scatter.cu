// Writes, adds or multiplies rows into a batch of tables. Python chooses which by `KIND`.
//
// - `order` sorts each table's indices, stably. So one thread finds all the updates of its element side by
//   side and applies them in order, with no atomics.
// - No thread looks for an index that is out of range, so it does nothing.

#include "common.cuh"

constexpr int SET = 0, ADD = 1, MULTIPLY = 2;
// A common token has thousands of updates. Its threads load this many at once, and so wait for memory less.
constexpr int IN_FLIGHT = 16;

// One thread for each element of the result. If it `starts_at_zero`, it does not read `tables`.
ELEMENTWISE void scatter_rows(int i, const T* tables, bool starts_at_zero, const T* source,
                              const int64* index, const int64* order, int rows, int count, int width,
                              T* result) {
  const int row = i / width % rows, start = i / width / rows * count;
  const auto update_at = [&](int k) { return start + int(order[start + k]); };
  const auto first_from = [&](int wanted) {
    int low = 0, high = count;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (index[update_at(middle)] < wanted) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  };
  T value = starts_at_zero ? T(0) : tables[i];
  int first = first_from(row);
  // Most rows of a large table have no update, and need no second search.
  const int stop = first < count && index[update_at(first)] == row ? first_from(row + 1) : first;
  ROLLED for (; first < stop; first += IN_FLIGHT) {
    T updates[IN_FLIGHT];
    FOR_EACH(k, IN_FLIGHT) {
      updates[k] = source[update_at(first + k < stop ? first + k : first) * width + i % width];
    }
    FOR_EACH(k, IN_FLIGHT) {
      if (first + k >= stop) break;
      if constexpr (KIND == SET) value = updates[k];
      if constexpr (KIND == ADD) value = T(Wrapping(value) + Wrapping(updates[k]));
      if constexpr (KIND == MULTIPLY) value = T(Wrapping(value) * Wrapping(updates[k]));
    }
  }
  result[i] = value;
}
