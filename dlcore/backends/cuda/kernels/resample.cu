// Bilinear resampling of channels-last images.
//
// - Pixels lie at whole coordinates. All beyond the image have the value `fill`, as does a NaN coordinate.
// - A pixel of weight 0 is not read, so whole coordinates copy pixels exactly.

#include "common.cuh"

// The pixel at or before a coordinate, and the weight of the next one.
struct Between {
  int first;
  float weight;
};

__device__ inline Between between(float coordinate, int size) {
  const float near = coordinate > -1 && coordinate < size ? coordinate : -1, whole = floorf(near);
  return {int(whole), near - whole};
}

// One thread for each element of the result, which has `pixels` in each image.
ELEMENTWISE void resample(int i, const float* images, const float* rows, const float* columns,
                          const float* fill, int channels, int height, int width, int pixels, float* result) {
  const int place = i / channels, image = place / pixels, channel = i % channels;
  const Between y = between(rows[place], height), x = between(columns[place], width);
  const auto pixel = [&](int row, int column) {
    const bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
    return is_inside ? images[((image * height + row) * width + column) * channels + channel] : *fill;
  };
  const auto along = [&](int row) {
    const float left = pixel(row, x.first);
    return x.weight > 0 ? left + x.weight * (pixel(row, x.first + 1) - left) : left;
  };
  const float upper = along(y.first);
  result[i] = y.weight > 0 ? upper + y.weight * (along(y.first + 1) - upper) : upper;
}
