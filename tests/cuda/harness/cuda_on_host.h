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
float fmaxf(float, float), powf(float, float), sqrtf(float), tanhf(float);
double floor(double);
}

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __expf(float x) { return expf(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }

extern "C" float __shfl_xor_sync(unsigned members, float x, int lane_mask);

// What kernels/ptx.cuh has on a GPU. An address in shared memory counts from the start of the block's.
extern "C" {
void cp_async(unsigned target, const void* source, bool is_valid);
void cp_async_commit(), wait_for_copies(int pending);
void load_matrices(unsigned* x, unsigned address, bool transposed);
void mma(float* c, const unsigned* a, unsigned b0, unsigned b1);
void mma_tf32(float* c, const unsigned* a, unsigned b0, unsigned b1);
unsigned to_tf32(unsigned bits), ld_shared(unsigned address);
void start_wgmma(float* d, int columns, unsigned long long a, unsigned long long b, bool transpose_a,
                 bool transpose_b);
void fence_proxy_async(), wgmma_commit(), wait_for_wgmma(int pending);
unsigned shared_address(const void* pointer);
}

template <int BYTES>
char* shared_memory() {
  alignas(1024) static char memory[BYTES];
  return memory;
}

template <int PENDING>
void cp_async_wait() {
  wait_for_copies(PENDING);
}

template <bool TRANSPOSED>
void ldmatrix(unsigned (&x)[4], unsigned address) {
  load_matrices(x, address, TRANSPOSED);
}

template <bool TRANSPOSE_A, bool TRANSPOSE_B, int N>
void wgmma(float (&d)[N][4], unsigned long long a, unsigned long long b) {
  start_wgmma(d[0], N * 8, a, b, TRANSPOSE_A, TRANSPOSE_B);
}

template <int PENDING>
void wgmma_wait() {
  wait_for_wgmma(PENDING);
}

inline void wgmma_fence() {}
inline void pin(float&) {}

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
