// Strided copies: every reshape, permutation, slice and concatenation that moves data.
//
// - Loops are listed from the fastest to the slowest. Strides count elements, and may be negative.
// - No two threads have the same target.

#include "common.cuh"

struct Loop {
  int size, source_stride, target_stride;
};

ELEMENTWISE void strided_copy(int i, const T* source, int source_offset, int target_offset, const Loop* loops,
                              int depth, T* target) {
  int from = source_offset, to = target_offset;
  for (int level = 0; level < depth; ++level) {
    const Loop loop = loops[level];
    const int place = i % loop.size;
    from += place * loop.source_stride;
    to += place * loop.target_stride;
    i /= loop.size;
  }
  target[to] = source[from];
}
