// Strided copies: every reshape, permutation, slice and concatenation that moves data.
//
// - Loops are listed from the fastest to the slowest. Strides count elements, and may be negative.
// - A large copy has its loops compiled in, as LOOPS, and moves LANES neighbours at a time.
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
  store(target, to, load<LANES>(source, from));
}

#ifdef LOOPS
ELEMENTWISE void sized_copy(int i, const T* source, int source_offset, int target_offset, T* target) {
  constexpr Loop loops[] = LOOPS;
  strided_copy(i, source, source_offset, target_offset, loops, sizeof loops / sizeof(Loop), target);
}
#endif
