// Softmax, its logarithm and their gradients, along the lines of an (outer, along, inner) array.
//
// - The maximum is subtracted first, and is never added back: logits of 1e8 lose no precision.
// - A NaN, an infinite maximum or a line of -inf alone makes the whole line NaN.
// - A narrow line belongs to one thread, and a wide one to a block. Lines are never empty or split.

#include "lines.cuh"

// The two ways of working on a line. They differ in how partial results are combined.
struct Alone {
  __device__ float sum(float mine) const { return mine; }
  __device__ float max(float mine) const { return mine; }
};

struct Together {
  Lines lines;
  __device__ float sum(float mine) const { return line_sum(lines, Pack<float, 1>{mine}).at[0]; }
  __device__ float max(float mine) const { return line_max(lines, mine); }
};

__device__ inline Share whole_line(int line, int along, int inner) {
  Share share = {};
  share.stop = along;
  share.step = 1;
  share.start = line / inner * along * inner + line % inner;
  share.stride = inner;
  return share;
}

template <typename Team>
__device__ void normalize_line(Team team, Share share, const float* x, bool logarithm, float* y) {
  float peak = x[share.start];
  for (unsigned k = share.first; k < share.stop; k += share.step) peak = larger(peak, x[share.at(k)]);
  peak = team.max(peak);

  float total = 0;
  for (unsigned k = share.first; k < share.stop; k += share.step) total += expf(x[share.at(k)] - peak);
  total = team.sum(total);

  const float log_total = logf(total);
  for (unsigned k = share.first; k < share.stop; k += share.step) {
    const float shifted = x[share.at(k)] - peak;
    y[share.at(k)] = logarithm ? shifted - log_total : expf(shifted) / total;
  }
}

template <typename Team>
__device__ void differentiate_line(Team team, Share share, const float* grad, const float* y, bool logarithm,
                                   float* x_grad) {
  float total = 0;
  for (unsigned k = share.first; k < share.stop; k += share.step) {
    const int i = share.at(k);
    total += logarithm ? grad[i] : grad[i] * y[i];
  }
  total = team.sum(total);

  for (unsigned k = share.first; k < share.stop; k += share.step) {
    const int i = share.at(k);
    x_grad[i] = logarithm ? grad[i] - expf(y[i]) * total : y[i] * (grad[i] - total);
  }
}

ELEMENTWISE void softmax(int i, const float* x, int along, int inner, bool logarithm, float* y) {
  normalize_line(Alone{}, whole_line(i, along, inner), x, logarithm, y);
}

ELEMENTWISE void softmax_grad(int i, const float* grad, const float* y, int along, int inner, bool logarithm,
                              float* x_grad) {
  differentiate_line(Alone{}, whole_line(i, along, inner), grad, y, logarithm, x_grad);
}

COOPERATIVE void wide_softmax(const float* x, Lines lines, int this_block, bool logarithm, float* y) {
  normalize_line(Together{lines}, my_share(lines, this_block), x, logarithm, y);
}

COOPERATIVE void wide_softmax_grad(const float* grad, const float* y, Lines lines, int this_block,
                                   bool logarithm, float* x_grad) {
  differentiate_line(Together{lines}, my_share(lines, this_block), grad, y, logarithm, x_grad);
}
