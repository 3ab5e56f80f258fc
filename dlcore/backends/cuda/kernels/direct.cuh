// What the kernels of convolution with no workspace share.

#include "lines.cuh"
#include "sliding.cuh"

__device__ inline Floats floats_at(const T* array, int element) { return widened(load<LANES>(array, element)); }

__device__ inline void add_products(Floats& sum, Floats a, Floats b) {
  FOR_EACH(lane, LANES) sum.at[lane] += a.at[lane] * b.at[lane];
}
