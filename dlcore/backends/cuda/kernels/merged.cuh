// What the parts of a merged kernel share: how they find their arguments.
//
// - Arguments are words in a constant table. An array's word is its place among the launch's addresses.
// - The first addresses are a kernel argument, and so cost no trip to memory. Any more lie in an array.

#ifndef MERGED_CUH
#define MERGED_CUH

#include "lines.cuh"

constexpr int PAGE_ADDRESSES = 496;

struct Address {
  void* pointer;
};

struct Page {
  Address at[PAGE_ADDRESSES];
};

// Reads arguments one after another.
struct Arguments {
  const int* words;
  const Page& page;
  const Address* further;

  __device__ int number() { return *words++; }

  __device__ void* array() {
    const int place = number();
    return place < PAGE_ADDRESSES ? page.at[place].pointer : further[place - PAGE_ADDRESSES].pointer;
  }

  __device__ Lines lines() { return {number(), number(), number(), number(), number(), number()}; }
};

#endif
