// What every kernel file relies on.
//
// - A function marked ELEMENTWISE is the body of a cupy.ElementwiseKernel. It is called once for each `i`,
//   in any order. One marked COOPERATIVE is the body of a cupy.RawKernel, whose threads may share memory.
// - Python reads each signature and passes the arguments by name. A pointer to const is an input, any
//   other pointer is an output, and a struct holds only ints. `T` is the element type, chosen by Python.
// - No buffer has 2^31 elements, so an index fits an int. Division is far cheaper in 32 bits.
// - Outputs start as garbage. There are no atomics, so a rerun gives the same bits.

#define ELEMENTWISE __device__ inline
#define COOPERATIVE __device__ inline

typedef long long int64;

template <typename Number>
__device__ bool is_nan(Number x) {
  return x != x;
}

// The maximum, or NaN if either is: fmaxf would hide it.
template <typename Number>
__device__ Number larger(Number a, Number b) {
  return a > b || is_nan(a) ? a : b;
}

// For a count of at least 1.
__device__ inline int ceil_div(int count, int divisor) { return (count - 1) / divisor + 1; }

// A place in a batch of channels-last images. Neighbouring threads take neighbouring channels.
struct Cell {
  int image, row, column, channel;
};

__device__ inline Cell cell_at(int i, int height, int width, int channels) {
  const int pixel = i / channels, image_row = pixel / width;
  return {image_row / height, image_row % height, pixel % width, i % channels};
}
