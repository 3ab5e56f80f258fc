// How the threads of a large launch share a (pixels, CHANNELS) array.
//
// - A thread takes one pack of channels at a group of neighbouring pixels. It loads them all before it stores
//   any, which keeps enough bytes in flight, and it loads the operands of its channels once.
// - A group is GROUP_ROWS x GROUP_COLUMNS pixels of an image WIDTH wide. Groups tile the array exactly.

#include "common.cuh"

constexpr int GROUP = GROUP_ROWS * GROUP_COLUMNS;

// The first element of one pixel's pack. `i` counts the packs of all groups.
__device__ inline int element_of(unsigned i, int member) {
  constexpr unsigned PACKS = CHANNELS / LANES, ACROSS = WIDTH / GROUP_COLUMNS;
  const unsigned group = i / PACKS;
  const int first = group / ACROSS * GROUP_ROWS * WIDTH + group % ACROSS * GROUP_COLUMNS;
  const int offset = member / GROUP_COLUMNS * WIDTH + member % GROUP_COLUMNS;
  return first * CHANNELS + int(i % PACKS) * LANES + offset * CHANNELS;
}
