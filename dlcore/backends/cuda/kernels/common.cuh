// What every kernel file relies on.
//
// - A function marked ELEMENTWISE is the body of a cupy.ElementwiseKernel. It is called once for each `i`,
//   in any order. One marked COOPERATIVE is the body of a cupy.RawKernel, whose threads may share memory.
// - Python reads each signature and passes the arguments by name. A pointer to const is an input, any
//   other pointer is an output, and a struct holds only ints. `T` is the element type, chosen by Python.
// - Where Python also chooses `LANES`, `i` counts packs of that many neighbouring elements. A function that
//   returns its pack has it stored, or else handed straight to the formula that reads it.
// - A cooperative function that asks for `this_block`, and ignores blockIdx, can be part of a merged launch.
// - No buffer has 2^31 elements, so an index fits an int. Division is far cheaper in 32 bits.
// - Outputs start as garbage. There are no atomics, so a rerun gives the same bits.

#ifndef COMMON_CUH
#define COMMON_CUH

#define ELEMENTWISE __device__ inline
#define COOPERATIVE __device__ inline

typedef long long int64;
typedef unsigned short Bfloat;  // the high half of a float

// Arithmetic is in float, however a number is stored.
__device__ inline float widened(float x) { return x; }
__device__ inline float widened(Bfloat x) { return __int_as_float(unsigned(x) << 16); }

// Rounds to the nearest, with ties to even. A NaN stays one, whichever of its bits are set.
template <typename Stored>
__device__ Stored narrowed(float x) {
  if constexpr (sizeof(Stored) == sizeof(float)) return x;
  const unsigned bits = __float_as_int(x);
  return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Neighbouring elements that move together: four floats take one 16-byte load.
template <typename Number, int N>
struct alignas(sizeof(Number[N]) < 16 ? sizeof(Number[N]) : 16) Pack {
  Number at[N];
};

#define FOR_EACH(index, count) _Pragma("unroll") for (int index = 0; index < count; ++index)
#define ROLLED _Pragma("unroll 1")  // For a loop of one or two turns, which unrolling only makes larger.

// Arrays start on a boundary of 256 bytes, and `element` is a multiple of N.
template <int N, typename Number>
__device__ Pack<Number, N> load(const Number* array, int element) {
  return *reinterpret_cast<const Pack<Number, N>*>(&array[element]);
}

template <int N, typename Number>
__device__ void store(Number* array, int element, Pack<Number, N> pack) {
  *reinterpret_cast<Pack<Number, N>*>(&array[element]) = pack;
}

template <int N, typename Stored>
__device__ Pack<float, N> widened(Pack<Stored, N> stored) {
  Pack<float, N> floats;
  FOR_EACH(lane, N) floats.at[lane] = widened(stored.at[lane]);
  return floats;
}

template <typename Stored, int N>
__device__ Pack<Stored, N> narrowed(Pack<float, N> floats) {
  Pack<Stored, N> stored;
  FOR_EACH(lane, N) stored.at[lane] = narrowed<Stored>(floats.at[lane]);
  return stored;
}

template <int N, typename Number>
__device__ void add_to(Pack<Number, N>& sum, Pack<Number, N> term) {
  FOR_EACH(lane, N) sum.at[lane] += term.at[lane];
}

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

#endif
