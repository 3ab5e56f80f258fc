// What CUDA provides to a kernel, for a host compiler. runtime.cpp supplies the threads.

#include <assert.h>
#include <stddef.h>
#include <string.h>

#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads, blocks)

// Blocks run one at a time, so one copy serves them all. The runtime poisons it before each block.
#define __shared__ static

struct Dim3 {
  unsigned x, y, z;
};

// Constant for each thread: the runtime changes them only while the thread is not running.
extern "C" const Dim3 threadIdx, blockIdx, blockDim, gridDim;

// Known by its line, since the compiler may copy one call to several addresses.
extern "C" void wait_at_barrier(int line);
#define __syncthreads() wait_at_barrier(__LINE__)

extern "C" {
float cosf(float), expf(float), expm1f(float), fabsf(float), floorf(float), fmodf(float, float), logf(float);
float powf(float, float), sqrtf(float), tanhf(float);
double floor(double);
}

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }

#include <cupy/carray.cuh>

// Calls a kernel as the driver does: each argument is read from an address, with the parameter's own size.
template <typename... Parameters>
inline void call_kernel(void (*kernel)(Parameters...), void** arguments) {
  // Braces evaluate from left to right, which a plain call does not promise.
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  Call{kernel, *static_cast<Parameters*>(*arguments++)...};
}
