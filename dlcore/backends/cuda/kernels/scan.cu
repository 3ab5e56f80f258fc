// Scans the lines of an (outer, along, inner) array. Python chooses the operation by `KIND`.
//
// - A line is cut into chunks, and one thread takes each. The first launch sums the chunks up. In the second,
//   each thread combines the summaries before its chunk, and goes on from there.
// - Totals have the type `Wide`, which is double for floats. The order of operations depends on the shape.

#include "common.cuh"

constexpr int SUM = 0, PRODUCT = 1, MAX = 2, LINEAR = 3;

struct Chunks {
  int along, inner, length, per_line, reverse;
};

// What a stretch of a line does to the total before it. Only LINEAR has a factor.
struct Stretch {
  Wide value, factor;
};

__device__ inline Stretch joined(Stretch a, Stretch b) {
  if constexpr (KIND == SUM) return {Wide(Wrapping(a.value) + Wrapping(b.value)), 1};
  if constexpr (KIND == PRODUCT) return {Wide(Wrapping(a.value) * Wrapping(b.value)), 1};
  if constexpr (KIND == MAX) return {larger(a.value, b.value), 1};
  return {b.value + b.factor * a.value, a.factor * b.factor};
}

// Calls `visit(offset, stretch)` for each element of a thread's chunk, in the order of the scan.
template <typename Visit>
__device__ void walk(Cell chunk, Chunks chunks, const T* x, const T* factors, Visit visit) {
  const int first = chunk.row * chunks.length;
  for (int k = first; k < chunks.along && k - first < chunks.length; ++k) {
    const int place = chunks.reverse ? chunks.along - 1 - k : k;
    const int at = (chunk.image * chunks.along + place) * chunks.inner + chunk.column;
    visit(at, Stretch{Wide(x[at]), Wide(factors[at])});
  }
}

// A running total, which takes its first stretch as it is.
struct Total {
  Stretch so_far;
  bool has_begun;

  __device__ void add(Stretch next) {
    so_far = has_begun ? joined(so_far, next) : next;
    has_begun = true;
  }
};

ELEMENTWISE void summarize_chunks(int i, const T* x, const T* factors, Chunks chunks, Wide* chunk_values,
                                  Wide* chunk_factors) {
  const Cell chunk = cell_at(i, chunks.per_line, chunks.inner, 1);
  Total total = {};
  walk(chunk, chunks, x, factors, [&](int, Stretch next) { total.add(next); });
  chunk_values[i] = total.so_far.value;
  chunk_factors[i] = total.so_far.factor;
}

ELEMENTWISE void scan_chunks(int i, const T* x, const T* factors, const Wide* chunk_values,
                             const Wide* chunk_factors, Chunks chunks, T* y) {
  const Cell chunk = cell_at(i, chunks.per_line, chunks.inner, 1);
  Total total = {};
  for (int earlier = i - chunk.row * chunks.inner; earlier < i; earlier += chunks.inner) {
    total.add({chunk_values[earlier], chunk_factors[earlier]});
  }
  walk(chunk, chunks, x, factors, [&](int at, Stretch next) {
    total.add(next);
    y[at] = T(total.so_far.value);
  });
}
