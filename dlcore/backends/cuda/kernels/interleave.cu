// From images whose few channels are planes, to channels-last ones.
//
// - A thread takes LANES neighbouring pixels: a pack from each plane, and CHANNELS packs of the result.
// - A plane has PIXELS elements, which is a multiple of LANES.

#include "common.cuh"

// Python prints a pointwise formula as `pack_at`, which takes an element of the planes.
template <typename Planes>
__device__ void interleave(unsigned i, T* images, Planes pack_at) {
  constexpr unsigned PACKS = PIXELS / LANES;
  const int first = i / PACKS * CHANNELS * PIXELS + i % PACKS * LANES;
  Pack<T, LANES> planes[CHANNELS];
  FOR_EACH(channel, CHANNELS) planes[channel] = pack_at(first + channel * PIXELS);
  FOR_EACH(k, CHANNELS) {
    Pack<T, LANES> mixed;
    FOR_EACH(lane, LANES) {
      const int place = k * LANES + lane;
      mixed.at[lane] = planes[place % CHANNELS].at[place / CHANNELS];
    }
    store(images, (i * CHANNELS + k) * LANES, mixed);
  }
}
