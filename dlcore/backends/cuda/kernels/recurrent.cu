// One step of an LSTM, and one of its gradient. A matrix product runs between two steps.
//
// - There is one thread for each hidden unit of each sample. Sequences lie as (samples, steps, features).
// - `cell` and `cell_grad` are printed from the formulas in dlcore/ir/recurrent.py, which give the order of
//   their inputs and results.
// - A thread reads its state before it writes the new one, so both may be the same array.

#include "common.cuh"

constexpr int GATES = 4;

__device__ inline void cell(const float* in, float* out);
__device__ inline void cell_grad(const float* in, float* out);

struct Moment {
  int step, steps, hidden;
};

// Where a thread's unit lies at this step: in a sequence of states, and in the first gate of one of gates.
struct Unit {
  int sample, column, state, gate;
};

__device__ inline Unit unit_at(int i, Moment now) {
  const int sample = i / now.hidden, column = i % now.hidden, row = sample * now.steps + now.step;
  return {sample, column, row * now.hidden + column, row * GATES * now.hidden + column};
}

// `gates` holds the sums of products, and takes the activated gates in their place.
ELEMENTWISE void lstm_step(int i, const float* h, const float* c, const float* bias, const int64* lengths,
                           Moment now, float* gates, float* output, float* all_h, float* all_c, float* next_h,
                           float* next_c) {
  const Unit unit = unit_at(i, now);
  float in[11] = {float(now.step < lengths[unit.sample]), h[i], c[i]}, out[7];
  for (int k = 0; k < GATES; ++k) {
    in[3 + k] = gates[unit.gate + k * now.hidden];
    in[7 + k] = bias[unit.column + k * now.hidden];
  }
  cell(in, out);
  all_h[unit.state] = in[1];
  all_c[unit.state] = in[2];
  next_h[i] = out[0];
  next_c[i] = out[1];
  output[unit.state] = out[2];
  for (int k = 0; k < GATES; ++k) gates[unit.gate + k * now.hidden] = out[3 + k];
}

ELEMENTWISE void lstm_step_grad(int i, const float* h_grad, const float* c_grad, const float* grad,
                                const float* all_c, const float* gates, const int64* lengths, Moment now,
                                float* gates_grad, float* next_h_grad, float* next_c_grad) {
  const Unit unit = unit_at(i, now);
  const float active = now.step < lengths[unit.sample];
  float in[9] = {active, h_grad[i], c_grad[i], grad[unit.state], all_c[unit.state]}, out[6];
  for (int k = 0; k < GATES; ++k) in[5 + k] = gates[unit.gate + k * now.hidden];
  cell_grad(in, out);
  next_h_grad[i] = out[0];
  next_c_grad[i] = out[1];
  for (int k = 0; k < GATES; ++k) gates_grad[unit.gate + k * now.hidden] = out[2 + k];
}
