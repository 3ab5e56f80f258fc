// The instructions of kernels/ptx.cuh, for runtime.cpp.
//
// - Fragments lie as in NVIDIA's CuTe: SM80_16x8x16_F32BF16BF16F32_TN, SM75_U32x4_LDSM_N, SM75_U16x8_LDSM_T
//   and, for wgmma, the canonical layouts with the 128-byte swizzle.
// - Asynchronous work is as late as it may be. A copy poisons its target at once, and fills it only when it
//   is waited for. A wgmma reads its operands both when it starts and when it is waited for.
// - All of a block's warps must run a warp-wide instruction together.
// - A bank conflict in ldmatrix is a fault.

#include <deque>

namespace {

constexpr int WARP = 32, CHUNK_BYTES = 16;

struct Copy {
  char* target;
  char bytes[CHUNK_BYTES];
};

struct Product {
  float* d;
  int columns;
  uint64_t a, b;
  bool transpose_a, transpose_b;
};

// Work that a thread has started, in the groups that it has committed. The last group is still open.
template <typename Work>
struct Groups {
  std::deque<std::vector<Work>> groups{1};

  template <typename Finish>
  void wait(size_t pending, Finish finish) {
    for (; groups.size() > pending + 1; groups.pop_front()) {
      for (const Work& work : groups.front()) finish(work);
    }
  }
};

struct Lane {
  Groups<Copy> copies;
  Groups<Product> products;
  bool has_unfenced_copies = false;
  unsigned turn = 0, offered[2][6];  // A lane may offer its next operands before the others have read these.
};

std::vector<Lane> lanes;

void reset_async_work(int threads) { lanes.assign(threads, {}); }

uintptr_t shared_base() { return launch->shared.start & ~uintptr_t(1023); }

char* shared_chunk(unsigned address, bool store) {
  const uintptr_t place = shared_base() + address;
  if (!launch->shared.holds(place, CHUNK_BYTES)) fail("an access outside shared memory");
  check(reinterpret_cast<void*>(place), CHUNK_BYTES, CHUNK_BYTES, store);
  return reinterpret_cast<char*>(place);
}

// Gives the warp this lane's words, and returns a function from a lane to that lane's.
auto exchange(std::initializer_list<unsigned> words) {
  const unsigned turn = lanes[thread].turn ^= 1;
  std::copy(words.begin(), words.end(), lanes[thread].offered[turn]);
  pause_at(IN_A_WARP_INSTRUCTION);
  return [turn](int lane) { return lanes[thread / WARP * WARP + lane].offered[turn]; };
}

float widened(const void* bfloats, int place) {
  return __builtin_bit_cast(float, unsigned(static_cast<const uint16_t*>(bfloats)[place]) << 16);
}

// The address of an element of a wgmma's operand.
unsigned address_in(uint64_t descriptor, bool is_mn_major, int mn, int k) {
  const auto field = [&](int first) { return unsigned(descriptor >> first & 0x3FFF) << 4; };
  if (descriptor >> 62 != 1) fail("a descriptor without the 128-byte swizzle");
  const unsigned leading = field(16), stride = field(32);
  const unsigned offset = is_mn_major ? mn % 64 * 2 + mn / 64 * leading + k % 8 * 128 + k / 8 * stride
                                      : mn % 8 * 128 + mn / 8 * stride + k * 2;
  const unsigned address = field(0) + offset;
  return address ^ (address >> 7 & 7) << 4;
}

// The threads of a warpgroup share out the checks of an operand's chunks.
void check_operand(uint64_t descriptor, bool is_mn_major, int size) {
  for (int chunk = thread % (4 * WARP); chunk < size * 2; chunk += 4 * WARP) {
    const int mn = is_mn_major ? chunk / 16 * 8 : chunk / 2, k = is_mn_major ? chunk % 16 : chunk % 2 * 8;
    shared_chunk(address_in(descriptor, is_mn_major, mn, k), false);
  }
}

void check_operands(const Product& product) {
  check_operand(product.a, product.transpose_a, 64);
  check_operand(product.b, product.transpose_b, product.columns);
}

void finish_product(const Product& product) {
  check_operands(product);
  const auto read = [](uint64_t descriptor, bool is_mn_major, int mn, float (&line)[16]) {
    for (int k = 0; k < 16; ++k) {
      const uintptr_t place = shared_base() + address_in(descriptor, is_mn_major, mn, k);
      line[k] = widened(reinterpret_cast<void*>(place), 0);
    }
  };
  float a[2][16], b[16];
  const int row = thread / WARP % 4 * 16 + thread % WARP / 4;
  for (int half : {0, 1}) read(product.a, product.transpose_a, row + half * 8, a[half]);
  for (int own = 0; own < product.columns / 4; ++own) {
    read(product.b, product.transpose_b, own / 2 * 8 + thread % 4 * 2 + own % 2, b);
    for (int half : {0, 1}) {
      for (int k = 0; k < 16; ++k) product.d[own / 2 * 4 + half * 2 + own % 2] += a[half][k] * b[k];
    }
  }
}

}  // namespace

extern "C" {

unsigned shared_address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) - shared_base(); }

void cp_async(unsigned target, const void* source, bool is_valid) {
  Copy copy = {shared_chunk(target, true), {}};
  if (is_valid) check(source, CHUNK_BYTES, CHUNK_BYTES, false), memcpy(copy.bytes, source, CHUNK_BYTES);
  memset(copy.target, 0xFF, CHUNK_BYTES);
  lanes[thread].copies.groups.back().push_back(copy);
}

void cp_async_commit() { lanes[thread].copies.groups.emplace_back(); }

void wait_for_copies(int pending) {
  lanes[thread].copies.wait(pending, [](const Copy& copy) {
    memcpy(shared_chunk(shared_address(copy.target), true), copy.bytes, CHUNK_BYTES);
    lanes[thread].has_unfenced_copies = true;
  });
}

void load_matrices(unsigned* x, unsigned address, bool transposed) {
  shared_chunk(address, false);
  const auto of = exchange({address});
  const int lane = thread % WARP;
  for (int other = lane / 8 * 8; other < lane; ++other) {
    if (of(other)[0] % 128 == address % 128) fail("a bank conflict in ldmatrix");
  }
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto at = [&](int row, int column) {
      return unsigned(reinterpret_cast<const uint16_t*>(shared_base() + of(matrix * 8 + row)[0])[column]);
    };
    const int own = lane / 4, pair = lane % 4 * 2;
    x[matrix] = transposed ? at(pair, own) | at(pair + 1, own) << 16
                           : at(own, pair) | at(own, pair + 1) << 16;
  }
}

void mma(float* c, const unsigned* a, unsigned b0, unsigned b1) {
  const auto of = exchange({a[0], a[1], a[2], a[3], b0, b1});
  const int lane = thread % WARP;
  for (int value = 0; value < 4; ++value) {
    const int m = lane / 4 + value / 2 * 8, n = lane % 4 * 2 + value % 2;
    for (int k = 0; k < 16; ++k) {
      const float from_a = widened(of(m % 8 * 4 + k % 8 / 2), k % 2 + m / 8 * 2 + k / 8 * 4);
      c[value] += from_a * widened(of(n * 4 + k % 8 / 2) + 4, k % 2 + k / 8 * 2);
    }
  }
}

float __shfl_xor_sync(unsigned members, float x, int lane_mask) {
  if (members != ~0u) fail("a shuffle in part of a warp");
  const auto of = exchange({__builtin_bit_cast(unsigned, x)});
  return __builtin_bit_cast(float, of((thread ^ lane_mask) % WARP)[0]);
}

unsigned ld_shared(unsigned address) {
  const char* word = shared_chunk(address & ~15, false) + address % 16;
  if (address % 4) fail("a misaligned ld.shared");
  const auto of = exchange({address});
  for (int other = 0; other < thread % WARP; ++other) {
    if (of(other)[0] % 128 == address % 128 && of(other)[0] != address) fail("a bank conflict in ld.shared");
  }
  return *reinterpret_cast<const unsigned*>(word);
}

// Ties go away from zero.
unsigned to_tf32(unsigned bits) { return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFFFFFF : bits + 0x1000; }

// As CuTe's SM80_16x8x8_F32TF32TF32F32_TN. Tensor cores ignore the low 13 bits of a factor.
void mma_tf32(float* c, const unsigned* a, unsigned b0, unsigned b1) {
  const auto of = exchange({a[0], a[1], a[2], a[3], b0, b1});
  const auto factor = [](unsigned bits) { return __builtin_bit_cast(float, bits >> 13 << 13); };
  const int lane = thread % WARP;
  for (int value = 0; value < 4; ++value) {
    const int m = lane / 4 + value / 2 * 8, n = lane % 4 * 2 + value % 2;
    for (int k = 0; k < 8; ++k) {
      c[value] += factor(of(m % 8 * 4 + k % 4)[m / 8 + k / 4 * 2]) * factor(of(n * 4 + k % 4)[4 + k / 4]);
    }
  }
}

void fence_proxy_async() { lanes[thread].has_unfenced_copies = false; }

void start_wgmma(float* d, int columns, unsigned long long a, unsigned long long b, bool transpose_a,
                 bool transpose_b) {
  if (lanes[thread].has_unfenced_copies) fail("a wgmma with no proxy fence after the copies");
  const Product product = {d, columns, a, b, transpose_a, transpose_b};
  check_operands(product);
  lanes[thread].products.groups.back().push_back(product);
}

void wgmma_commit() { lanes[thread].products.groups.emplace_back(); }

void wait_for_wgmma(int pending) { lanes[thread].products.wait(pending, finish_product); }
}
