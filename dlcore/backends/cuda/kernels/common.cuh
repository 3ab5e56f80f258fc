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

// Two bfloat16 numbers in a word. Each is rounded to the nearest, with ties to even, and a NaN stays one.
__device__ inline unsigned bfloat_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto half = [](float x) {
    const unsigned bits = __float_as_int(x);
    return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return half(high) << 16 | half(low);
#endif
}

// The nearest float that bfloat16 holds.
__device__ inline float rounded(float x) { return __int_as_float(bfloat_pair(0.0f, x)); }

template <typename Stored>
__device__ Stored narrowed(float x) {
  if constexpr (sizeof(Stored) == sizeof(float)) return x;
  return bfloat_pair(x, 0.0f);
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

template <typename To, typename From>
__device__ To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "the sizes differ");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Bfloat16 converts in pairs: one instruction widens either half of a word, and one narrows both.
template <int N, typename Stored>
__device__ Pack<float, N> widened(Pack<Stored, N> stored) {
  Pack<float, N> floats;
  if constexpr (sizeof(Stored) == sizeof(Bfloat) && !(N & 1)) {
    const auto pairs = bit_cast<Pack<unsigned, N / 2>>(stored);
    FOR_EACH(lane, N) {
      const unsigned pair = pairs.at[lane / 2];
      floats.at[lane] = __int_as_float(lane % 2 ? pair & 0xFFFF0000 : pair << 16);
    }
  } else {
    FOR_EACH(lane, N) floats.at[lane] = widened(stored.at[lane]);
  }
  return floats;
}

template <typename Stored, int N>
__device__ Pack<Stored, N> narrowed(Pack<float, N> floats) {
  if constexpr (sizeof(Stored) == sizeof(Bfloat) && !(N & 1)) {
    Pack<unsigned, N / 2> pairs;
    FOR_EACH(k, N / 2) pairs.at[k] = bfloat_pair(floats.at[2 * k], floats.at[2 * k + 1]);
    return bit_cast<Pack<Stored, N>>(pairs);
  } else {
    Pack<Stored, N> stored;
    FOR_EACH(lane, N) stored.at[lane] = narrowed<Stored>(floats.at[lane]);
    return stored;
  }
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
