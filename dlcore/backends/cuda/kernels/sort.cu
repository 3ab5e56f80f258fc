// A stable merge sort of each row of a (rows, length) array. It moves positions, and reads keys through them.
//
// - Each thread finds its own element's rank, so no two threads write to one place.
// - NaN is above every number. Of equal keys, the one at the earlier position comes first.
// - A pass keeps only the first `kept` positions of each row, which the last pass may set below `length`.

#include "common.cuh"

// Whether the key at position `a` of a row comes before that at `b`.
__device__ inline bool precedes(const T* row, int a, int b, bool descending) {
  const T low = row[descending ? b : a], high = row[descending ? a : b];
  if (is_nan(low) || is_nan(high)) return !is_nan(low) || (is_nan(high) && a < b);
  return low < high || (low == high && a < b);
}

// Where the run of `run` elements from `first` ends.
__device__ inline int run_end(int first, int run, int length) {
  return length - first < run ? length : first + run;
}

// One thread for each element: sorts runs of `run` elements by counting those that come before it.
ELEMENTWISE void sort_runs(int i, const T* keys, int length, int run, bool descending, int kept,
                           int64* order) {
  const int row = i / length, place = i % length, first = place / run * run;
  int rank = first;
  for (int other = first; other < run_end(first, run, length); ++other) {
    rank += precedes(&keys[row * length], other, place, descending);
  }
  if (rank < kept) order[row * kept + rank] = place;
}

// One thread for each element: merges pairs of sorted runs, by a binary search of the other run.
ELEMENTWISE void merge_runs(int i, const T* keys, const int64* runs, int length, int run, bool descending,
                            int kept, int64* order) {
  const int row = i / length, place = i % length, own = place / run * run, other = (place / run ^ 1) * run;
  int low = other, high = run_end(other, run, length);
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (precedes(&keys[row * length], runs[row * length + middle], runs[i], descending)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  const int rank = place - (own < other ? other : own) + low;
  if (rank < kept) order[row * kept + rank] = runs[i];
}
