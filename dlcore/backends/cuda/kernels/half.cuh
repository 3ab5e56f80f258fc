// Conversions between float and float16, which is held as its bits in a short.
//
// - Rounding is to the nearest, with ties to even. Subnormal numbers, infinities and NaN are kept.
// - Only formulas that have a float16 include this file.

__device__ inline float from_half(short half) {
  const unsigned magnitude = half & 0x7FFF, sign = unsigned(half & 0x8000) << 16;
  if (magnitude < 0x400) return __int_as_float(sign | __float_as_int(magnitude * 0x1p-24f));
  return __int_as_float(sign | (magnitude << 13) + (magnitude < 0x7C00 ? 0x38000000 : 0x70000000));
}

__device__ inline short to_half(float x) {
  const unsigned bits = __float_as_int(x), magnitude = bits & 0x7FFFFFFF, sign = bits >> 16 & 0x8000;
  if (magnitude >= 0x47800000) return sign | (magnitude > 0x7F800000 ? 0x7E00 : 0x7C00);
  // The floats above 0.5 are as far apart as the subnormal float16 numbers.
  if (magnitude < 0x38800000) return sign | __float_as_int(fabsf(x) + 0.5f) - 0x3F000000;
  return sign | (magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13;
}
