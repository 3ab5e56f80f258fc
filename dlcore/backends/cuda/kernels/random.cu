// Uniform floats from Philox4x32-10, bit for bit as dlcore/ir/philox.py defines them.
//
// - `draws` holds the elements from `first` on. Each thread makes one block, which is four of them.
// - The seed, step and ordinal are read from device memory, so one launch serves every step.

#include "common.cuh"

struct Halves {
  unsigned high, low;
};

__device__ inline Halves halves(unsigned long long number) {
  return {unsigned(number >> 32), unsigned(number)};
}

__device__ inline void philox(unsigned (&words)[4], Halves key) {
  for (int round = 0; round < 10; ++round) {
    const Halves first = halves(words[0] * 0xD2511F53ull), second = halves(words[2] * 0xCD9E8D57ull);
    words[0] = second.high ^ words[1] ^ key.low;
    words[1] = second.low;
    words[2] = first.high ^ words[3] ^ key.high;
    words[3] = first.low;
    key.low += 0x9E3779B9u;
    key.high += 0xBB67AE85u;
  }
}

// The top 24 bits of each word of one block.
__device__ inline Pack<float, 4> block_of(int block, const int64* seed, const int64* step,
                                          const int64* ordinal) {
  unsigned words[4] = {unsigned(block), unsigned(*ordinal), halves(*step).low, halves(*step).high};
  philox(words, halves(*seed));
  Pack<float, 4> draws;
  FOR_EACH(word, 4) draws.at[word] = (words[word] >> 8) * 0x1p-24f;
  return draws;
}

// One of the nested loops that lead from an element of the draw to its place, listed fastest first.
struct Mode {
  int size, stride;
};

ELEMENTWISE void permuted_uniform(int i, const int64* seed, const int64* step, const int64* ordinal,
                                  int first, int count, const Mode* modes, int depth, float* draws) {
  const Pack<float, 4> block = block_of(first / 4 + i, seed, step, ordinal);
  for (int word = 0; word < 4; ++word) {
    const int element = 4 * i + word - first % 4;
    int rest = element, place = 0;
    for (int level = 0; level < depth; ++level) {
      place += rest % modes[level].size * modes[level].stride;
      rest /= modes[level].size;
    }
    if (0 <= element && element < count) draws[depth ? place : element] = block.at[word];
  }
}

ELEMENTWISE void uniform(int i, const int64* seed, const int64* step, const int64* ordinal, int first,
                         int count, float* draws) {
  permuted_uniform(i, seed, step, ordinal, first, count, nullptr, 0, draws);
}

typedef Pack<float, LANES> Floats;

// Draws inside the formula that uses them. The pack starts at `first_block`, and is whole blocks.
ELEMENTWISE Floats uniform_pack(int i, const int64* seed, const int64* step, const int64* ordinal,
                                int first_block) {
  Floats draws;
  FOR_EACH(part, LANES / 4) {
    const Pack<float, 4> block = block_of(first_block + i * (LANES / 4) + part, seed, step, ordinal);
    FOR_EACH(word, 4) draws.at[part * 4 + word] = block.at[word];
  }
  return draws;
}
