// Runs a kernel's threads on one host thread, and checks every memory access that they make.
//
// - Kernels are built with -fsanitize=thread, only so that the compiler calls the __tsan_ hooks below
//   before each load and store. The sanitizer's own library is not used.
// - An access must be aligned, and lie in an argument of the launch (an output, for a store), in shared
//   memory, in the kernel's constants or on the stack. Anything else stops the launch with a message.
// - The threads of a cooperative kernel are fibers, which take turns between barriers. Two that touch the
//   same shared byte between two barriers, one of them storing, are a race, whatever their order here.
//   So are two of its blocks that touch the same word of an output, one of them storing.

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

struct Dim3 {
  unsigned x, y, z;
};

struct Range {
  uintptr_t start, stop;
  bool holds(uintptr_t address, size_t size) const { return address >= start && address + size <= stop; }
};

// The same fields as `_Launch` in device.py.
struct Launch {
  void (*kernel)(void**);
  void** arguments;
  const Range* ranges;  // the outputs, and then whatever may only be read
  int writable, readable;
  Range shared;
  unsigned blocks;
  Dim3 block;
  bool cooperative;
};

extern "C" {
Dim3 threadIdx, blockIdx, blockDim, gridDim;
}

namespace {

constexpr size_t STACK_BYTES = 64 << 10;
constexpr int NOBODY = -1, SEVERAL = -2;
constexpr int FINISHED = 0, IN_A_WARP_INSTRUCTION = -1;

struct Fiber {
  jmp_buf resume;
  int barrier;  // the line where it waits, or FINISHED
  char stack[STACK_BYTES];
};

// Who has touched a byte of shared memory, and between which two barriers.
struct Touch {
  uint64_t interval;
  int reader, writer;
};

// Which blocks have touched a word of an output. They count from 1, so that a new record is all zeros.
struct Claim {
  int reader, writer;
};

const Launch* launch;
std::vector<std::vector<Claim>> claims;  // for each output
uint16_t last_range[1024];               // by the instruction that asks, since a launch may have hundreds
Range stack;
int thread;
uint64_t interval;
std::vector<Touch> touches;
std::vector<Fiber*> fibers;
jmp_buf scheduler, abandon;
char message[200];

[[noreturn]] void fail(const char* what) {
  snprintf(message, sizeof message, "%s, in thread (%u, %u, %u) of block %u", what, threadIdx.x, threadIdx.y,
           threadIdx.z, blockIdx.x);
  _longjmp(abandon, 1);
}

void check_shared(uintptr_t address, size_t size, bool store) {
  for (size_t byte = 0; byte < size; ++byte) {
    Touch& touch = touches[address - launch->shared.start + byte];
    if (touch.interval != interval) touch = {interval, NOBODY, NOBODY};
    const bool others_wrote = touch.writer != NOBODY && touch.writer != thread;
    const bool others_read = touch.reader != NOBODY && touch.reader != thread;
    if (others_wrote || (store && others_read)) fail("a race on shared memory");
    if (store) {
      touch.writer = thread;
    } else {
      touch.reader = others_read ? SEVERAL : thread;
    }
  }
}

void check_output(int output, uintptr_t address, size_t size, bool store) {
  const Range range = launch->ranges[output];
  const int block = blockIdx.x + 1;
  claims[output].resize((range.stop - range.start) / 4 + 1);
  for (size_t word = 0; word < size / 4; ++word) {
    Claim& claim = claims[output][(address - range.start) / 4 + word];
    const bool others_read = claim.reader && claim.reader != block;
    if ((claim.writer && claim.writer != block) || (store && others_read)) fail("a race between blocks");
    (store ? claim.writer : claim.reader) = others_read ? SEVERAL : block;
  }
}

[[gnu::always_inline]] inline void check(const void* pointer, size_t size, size_t alignment, bool store) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  if (stack.holds(address, size)) return;
  if (address % alignment) fail("a misaligned access");
  if (launch->shared.holds(address, size)) return check_shared(address, size, store);
  const int count = store ? launch->writable : launch->readable;
  uint16_t& k = last_range[reinterpret_cast<uintptr_t>(__builtin_return_address(0)) % 1024];
  if (k >= count || !launch->ranges[k].holds(address, size)) {
    for (k = 0; k < count && !launch->ranges[k].holds(address, size);) ++k;
    if (k == count) fail(store ? "a store outside the outputs" : "a load out of bounds");
  }
  if (launch->cooperative && k < launch->writable) check_output(k, address, size, store);
}

void pause_at(int barrier) {
  fibers[thread]->barrier = barrier;
  if (!_setjmp(fibers[thread]->resume)) _longjmp(scheduler, 1);
}

void run_fiber() {
  for (;;) {
    pause_at(FINISHED);
    launch->kernel(launch->arguments);
  }
}

// A context is needed only to get on to a new stack. Later switches are jumps, which make no system call.
void add_fiber() {
  thread = fibers.size();
  fibers.push_back(new Fiber);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = fibers[thread]->stack;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, run_fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void resume_fiber() {
  const uintptr_t bottom = reinterpret_cast<uintptr_t>(fibers[thread]->stack);
  stack = {bottom, bottom + STACK_BYTES};
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
  if (!_setjmp(scheduler)) _longjmp(fibers[thread]->resume, 1);
}

void reset_async_work(int threads);

void run_cooperative_block() {
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  while (int(fibers.size()) < threads) add_fiber();
  memset(reinterpret_cast<void*>(launch->shared.start), 0xFF, touches.size());
  reset_async_work(threads);
  ++interval;
  do {
    for (thread = 0; thread < threads; ++thread) {
      resume_fiber();
      if (fibers[thread]->barrier != fibers[0]->barrier) fail("a barrier that not all threads reach");
    }
    interval += fibers[0]->barrier != IN_A_WARP_INSTRUCTION;
  } while (fibers[0]->barrier != FINISHED);
}

void run_plain_block() {
  const uintptr_t top = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  stack = {top - STACK_BYTES, top};
  for (threadIdx = {}; threadIdx.x < blockDim.x; ++threadIdx.x) launch->kernel(launch->arguments);
}

}  // namespace

#include "tensor_cores.h"

extern "C" {

// Null, or what went wrong.
const char* run_launch(const Launch* given) {
  launch = given;
  gridDim = {launch->blocks, 1, 1};
  blockDim = launch->block;
  touches.resize(launch->shared.stop - launch->shared.start);
  claims.assign(launch->writable, {});
  if (_setjmp(abandon)) {
    // They stopped in the middle of a kernel.
    for (Fiber* fiber : fibers) delete fiber;
    fibers.clear();
    return message;
  }
  for (blockIdx = {}; blockIdx.x < gridDim.x; ++blockIdx.x) {
    launch->cooperative ? run_cooperative_block() : run_plain_block();
  }
  return nullptr;
}

void wait_at_barrier(int line) {
  if (!launch->cooperative) fail("a barrier in an elementwise kernel");
  pause_at(line);
}

#define HOOKS(size)                                                                  \
  void __tsan_read##size(const void* address) { check(address, size, size, false); } \
  void __tsan_write##size(const void* address) { check(address, size, size, true); }

HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

void __tsan_read_range(const void* address, size_t size) { check(address, size, 1, false); }
void __tsan_write_range(const void* address, size_t size) { check(address, size, 1, true); }
void __tsan_init() {}
}
