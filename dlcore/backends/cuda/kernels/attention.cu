// Attention in bfloat16 on tensor cores, as in FlashAttention-2: the scores never leave the registers.
//
// - Queries and keys are [samples, length, heads, KEY_SIZE], and values [samples, length, heads, VALUE_SIZE].
//   A query's statistics are [samples, length, heads].
// - A block holds TILE_M rows of one head, and streams the other side through two stages of shared memory,
//   STEP rows at a time. Its warps take each stage TILE_N rows at a time.
// - The gradient recomputes the weights twice, once by queries and once by keys, so that no two blocks add
//   to one result.
// - Without HAS_MASK or HAS_DROPOUT, the arguments for those are never read.

constexpr int WARPS_M = 4, WARPS_N = 1, STAGES = 2, WGMMA = 0, IN_FLIGHT = 0;
constexpr int LANES = 4;  // for random.cu

#ifdef __CUDA_ARCH__
template <bool, bool, typename... Operands>
__device__ void wgmma(Operands...);  // gemm.cuh names it.
#endif

#include "gemm.cuh"
#include "random.cu"

constexpr int STEP = TILE_K, WORD_BITS = 32, STEP_WORDS = STEP / WORD_BITS;

// Each head of keys serves `group` heads of queries.
struct AttentionSizes {
  int key_heads, group, queries, keys;
};

struct MaskStrides {
  int sample, head, query, key;
};

__device__ inline float minus_infinity() { return __int_as_float(0xFF800000); }

// Which head and which rows of it a block holds.
struct Share {
  int sample, head, heads, length, tile;

  __device__ int first() const { return tile * TILE_M; }

  __device__ int offset(int row) const { return (sample * length + row) * heads + head; }

  __device__ Share on_other_side(int its_head, int its_heads, int its_length) const {
    return {sample, its_head, its_heads, its_length, 0};
  }
};

__device__ inline Share share_of(int block, int heads, int length) {
  const int tiles = tiles_of(length, TILE_M), head = block / tiles;
  return {head / heads, head % heads, heads, length, block % tiles};
}

// One head's rows, as an operand of a Loader.
template <int SIZE>
struct Head : RowMajor<SIZE> {
  unsigned stride;
  __device__ Position row(unsigned index) const { return {index * stride, 0, 0}; }
};

// Brings STEP rows of a head to shared memory, padded with zeros to whole panels.
template <int SIZE>
using Rows = Loader<Head<SIZE>, false, tiles_of(SIZE, PANEL) * PANEL>;

template <int SIZE>
__device__ Rows<SIZE> rows_of(const T* array, Share share) {
  return {{{}, unsigned(share.heads * SIZE)}, &array[share.offset(0) * SIZE], unsigned(share.length), 0};
}

template <int SIZE>
struct alignas(ROW_BYTES) Buffer {
  char bytes[Rows<SIZE>::BYTES];
};

// Queues the copy of the block's own rows. They arrive with the first stage.
template <int SIZE>
__device__ void fetch_own(Buffer<SIZE> (&buffers)[MMAS_M], const T* array, Share share) {
  FOR_EACH(m, MMAS_M) rows_of<SIZE>(array, share).fetch(buffers[m].bytes, share.tile * MMAS_M + m);
}

// What a step reads. Bit `k` of a query's words in `kept` says whether dropout keeps its key `k`.
struct Stage {
  Buffer<KEY_SIZE> keys;      // or queries
  Buffer<VALUE_SIZE> values;  // or the output's gradient
  unsigned kept[STEP][STEP_WORDS];
};

// Calls `use(step, stage)` for each step, while the copies that `fetch` has queued for the next one run.
template <typename Fetch, typename Use>
__device__ void stream(int first, int stop, Fetch fetch, Use use) {
  fetch(first, 0);
  int stage = 0;
  ROLLED for (int step = first; step < stop; ++step, stage ^= 1) {
    const int next = step + 1;
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
    if (next < stop) fetch(next, stage ^ 1);
    use(step, stage);
  }
}

// A thread holds parts of two rows of each 16, and two neighbouring columns of each 8.
__device__ inline int own_row(int m, int half) { return warp_row(m) + half * 8 + threadIdx.x % WARP / 4; }

__device__ inline int own_column(int n, int side) { return n * MMA_N + threadIdx.x % 4 * 2 + side; }

#define FOR_EACH_ROW FOR_EACH(m, MMAS_M) FOR_EACH(half, 2)
#define FOR_EACH_COLUMN(count) FOR_EACH(n, count) FOR_EACH(side, 2)
#define OWN(fragments) fragments[m][n][half * 2 + side]

// Combines what the four threads of a row hold.
template <typename Combine>
__device__ float across_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(~0u, x, 1));
  return combine(x, __shfl_xor_sync(~0u, x, 2));
}

// The address that this lane gives ldmatrix for the 16 x 16 matrix at `row` and `column`. Its four quarters
// come by columns if DOWN_FIRST, and otherwise by rows.
template <bool DOWN_FIRST, int SIZE>
__device__ unsigned quarters(const Buffer<SIZE>& buffer, unsigned row, unsigned column) {
  const unsigned minor = threadIdx.x & 8, major = (threadIdx.x & 16) >> 1;
  row += (DOWN_FIRST ? minor : major) + threadIdx.x % 8, column += DOWN_FIRST ? major : minor;
  const unsigned panel = shared_address(buffer.bytes) + column / PANEL * Rows<SIZE>::PANEL_BYTES;
  return panel + swizzled(row, column % PANEL / CHUNK);
}

// products += own @ other[first : first + TILE_N].T
template <int SIZE>
__device__ void dot_rows(Accumulators& products, const Buffer<SIZE> (&own)[MMAS_M], const Buffer<SIZE>& other,
                         int first) {
  FOR_EACH(slice, tiles_of(SIZE, MMA_K)) {
    unsigned a[MMAS_M][4], b[4];
    FOR_EACH(m, MMAS_M) ldmatrix<false>(a[m], quarters<true>(own[m], warp_row(0), slice * MMA_K));
    FOR_EACH(pair, MMAS_N / 2) {
      ldmatrix<false>(b, quarters<false>(other, first + pair * MMA_K, slice * MMA_K));
      FOR_EACH(m, MMAS_M) FOR_EACH(k, 2) mma(products[m][pair * 2 + k], a[m], b[k * 2], b[k * 2 + 1]);
    }
  }
}

// The block's rows of a result.
template <int SIZE>
struct Sums {
  static constexpr int PAIRS = tiles_of(SIZE, MMA_K), COLUMNS = PAIRS * 2;
  float at[MMAS_M][COLUMNS][4] = {};

  // Adds weights @ other[first : first + TILE_N]. Two fragments of a product are one of a left factor.
  __device__ void add(const Accumulators& weights, const Buffer<SIZE>& other, int first) {
    FOR_EACH(slice, MMAS_N / 2) {
      unsigned a[MMAS_M][4], b[4];
      FOR_EACH_ROW FOR_EACH(k, 2) {
        const auto& four = weights[m][slice * 2 + k];
        a[m][k * 2 + half] = bfloat_pair(four[half * 2], four[half * 2 + 1]);
      }
      FOR_EACH(pair, PAIRS) {
        ldmatrix<true>(b, quarters<true>(other, first + slice * MMA_K, pair * MMA_K));
        FOR_EACH(m, MMAS_M) FOR_EACH(k, 2) mma(at[m][pair * 2 + k], a[m], b[k * 2], b[k * 2 + 1]);
      }
    }
  }

  // Stores one of the thread's rows, times `factor`.
  __device__ void store_row(T* array, Share share, int m, int half, float factor) const {
    constexpr int WIDTH = SIZE & 1 ? 1 : 2;
    const int row = share.first() + own_row(m, half);
    if (row >= share.length) return;
    FOR_EACH(n, COLUMNS) for (int side = 0; side < 2; side += WIDTH) {
      Pack<float, WIDTH> floats;
      FOR_EACH(lane, WIDTH) floats.at[lane] = at[m][n][half * 2 + (side | lane)] * factor;
      const int column = own_column(n, side);
      if (column < SIZE) store(array, share.offset(row) * SIZE + column, narrowed<T>(floats));
    }
  }
};

__device__ inline float bias_of(bool is_kept) { return is_kept ? 0.0f : minus_infinity(); }

template <typename Stored>
__device__ float bias_of(Stored bias) {
  return widened(bias);
}

// Turns products of queries and keys into scores.
struct Scoring {
  AttentionSizes sizes;
  float scale;
  const Mask* mask;
  MaskStrides strides;

  // The rows of `products` are keys if BY_KEYS, and otherwise queries.
  template <bool BY_KEYS>
  __device__ void apply(Accumulators& products, Share queries, int first_query, int first_key) const {
    // Not fused with a later subtraction, so that each pass finds the peak's own score equal to it.
    FOR_EACH_ROW FOR_EACH_COLUMN(MMAS_N) OWN(products) = __fmul_rn(OWN(products), scale);
    const int stop = first_key + (BY_KEYS ? TILE_M : TILE_N);
    if (!HAS_MASK && stop <= sizes.keys && (!IS_CAUSAL || stop <= first_query)) return;
    const unsigned start = queries.sample * strides.sample + queries.head * strides.head;
    FOR_EACH_ROW FOR_EACH_COLUMN(MMAS_N) {
      const int row = own_row(m, half), column = own_column(n, side);
      const int query = first_query + (BY_KEYS ? column : row), key = first_key + (BY_KEYS ? row : column);
      if (key >= sizes.keys || (IS_CAUSAL && key > query)) {
        OWN(products) = minus_infinity();
      } else if (HAS_MASK && query < sizes.queries) {
        OWN(products) += bias_of(mask[start + query * strides.query + key * strides.key]);
      }
    }
  }
};

// Draws what `uniform` would for the [samples, heads, queries, keys] weights, a step at a time.
struct Dropout {
  static_assert(!HAS_DROPOUT || TILE_M == STEP, "each thread draws one word of `kept`");
  const int64 *seed, *step, *ordinal;
  int first_draw;
  float probability, gain;

  static __device__ Dropout of(const void* seed, const void* step, const void* ordinal, int first_draw,
                               const float* probability) {
    const auto counter = [](const void* address) { return static_cast<const int64*>(address); };
    const float p = HAS_DROPOUT ? *probability : 0;
    return {counter(seed), counter(step), counter(ordinal), first_draw, p, p < 1 ? 1 / (1 - p) : 0};
  }

  __device__ void draw(Stage& stage, Share queries, int keys, int first_query, int first_key) const {
    if constexpr (HAS_DROPOUT) {
      const unsigned query = threadIdx.x / STEP_WORDS, word = threadIdx.x % STEP_WORDS;
      const unsigned head = queries.sample * queries.heads + queries.head;
      const unsigned row = head * queries.length + first_query + query;
      const unsigned first = first_draw + row * keys + first_key + word * WORD_BITS, skipped = first % 4;
      unsigned long long bits = 0;
      ROLLED for (unsigned bit = 0; bit < WORD_BITS + skipped; bit += 4) {
        const Pack<float, 4> draws = block_of((first + bit) / 4, seed, step, ordinal);
        unsigned long long four = 0;
        FOR_EACH(k, 4) four |= (draws.at[k] >= probability) << k;
        bits |= four << bit;
      }
      stage.kept[query][word] = bits >> skipped;
    }
  }

  // What multiplies a weight. The query and the key count from the first that were drawn for.
  __device__ float factor(const Stage& stage, unsigned query, unsigned key) const {
    if constexpr (!HAS_DROPOUT) return 1;
    return stage.kept[query][key / WORD_BITS] >> key % WORD_BITS & 1 ? gain : 0;
  }
};

// The queries that a block holds. Causal attention's later queries have more keys, so they start first.
__device__ inline Share share_of_queries(AttentionSizes sizes) {
  return share_of(gridDim.x - 1 - blockIdx.x, sizes.key_heads * sizes.group, sizes.queries);
}

// Calls `use(stage, first, scores)` with the scores of the block's queries for each TILE_N keys in a stage.
template <typename Use>
__device__ void stream_keys(Stage (&stages)[STAGES], const Buffer<KEY_SIZE> (&queries)[MMAS_M], Share own,
                            const T* key, const T* value, Scoring scoring, Dropout dropout, Use use) {
  const AttentionSizes sizes = scoring.sizes;
  const Share other = own.on_other_side(own.head / sizes.group, sizes.key_heads, sizes.keys);
  const int past_own = own.first() + TILE_M;
  const int keys = IS_CAUSAL && past_own < sizes.keys ? past_own : sizes.keys;
  const auto fetch = [&](int step, int stage) {
    rows_of<KEY_SIZE>(key, other).fetch(stages[stage].keys.bytes, step);
    rows_of<VALUE_SIZE>(value, other).fetch(stages[stage].values.bytes, step);
    dropout.draw(stages[stage], own, sizes.keys, own.first(), step * STEP);
  };
  stream(0, tiles_of(keys, STEP), fetch, [&](int step, int stage) {
    ROLLED for (int first = 0; first < STEP; first += TILE_N) {
      Accumulators scores = {};
      dot_rows(scores, queries, stages[stage].keys, first);
      scoring.apply<false>(scores, own, own.first(), step * STEP + first);
      use(stages[stage], first, scores);
    }
  });
}

template <typename Layout>
__device__ Layout& shared_as() {
  return *reinterpret_cast<Layout*>(shared_memory<SHARED_BYTES>());
}

COOPERATIVE void attention_forward(const T* query, const T* key, const T* value,
                                   const float* scale, const Mask* mask, const Counter* seed,
                                   const Counter* step, const Counter* ordinal, const float* probability,
                                   int first_draw, AttentionSizes sizes, MaskStrides strides, T* output,
                                   float* peak, float* log_total) {
  struct Shared {
    Buffer<KEY_SIZE> queries[MMAS_M];
    Stage stages[STAGES];
  }& shared = shared_as<Shared>();
  const Share own = share_of_queries(sizes);
  const Dropout dropout = Dropout::of(seed, step, ordinal, first_draw, probability);
  const auto finite = [](float highest) { return highest == minus_infinity() ? 0.0f : highest; };
  fetch_own(shared.queries, query, own);

  // The online softmax: the sums so far are relative to the highest score so far.
  Sums<VALUE_SIZE> sums;
  float highest[MMAS_M][2], totals[MMAS_M][2] = {};
  FOR_EACH_ROW highest[m][half] = minus_infinity();
  const auto use = [&](const Stage& stage, int first, Accumulators& scores) {
    FOR_EACH_ROW {
      float high = highest[m][half];
      FOR_EACH_COLUMN(MMAS_N) high = fmaxf(high, OWN(scores));  // A NaN gets through in its power.
      high = across_row(high, [](float a, float b) { return fmaxf(a, b); });
      const float shift = finite(high), decay = __expf(highest[m][half] - shift);
      highest[m][half] = high;
      totals[m][half] *= decay;
      FOR_EACH_COLUMN(sums.COLUMNS) OWN(sums.at) *= decay;
      FOR_EACH_COLUMN(MMAS_N) {
        const float power = __expf(OWN(scores) - shift);
        totals[m][half] += power;
        OWN(scores) = power * dropout.factor(stage, own_row(m, half), first + own_column(n, side));
      }
    }
    sums.add(scores, stage.values, first);
  };
  stream_keys(shared.stages, shared.queries, own, key, value, {sizes, *scale, mask, strides}, dropout, use);

  FOR_EACH_ROW {
    float total = across_row(totals[m][half], [](float a, float b) { return a + b; });
    if (total == 0) total = 1;
    sums.store_row(output, own, m, half, 1 / total);
    const int row = own.first() + own_row(m, half);
    if (own_column(0, 0) == 0 && row < own.length) {
      peak[own.offset(row)] = finite(highest[m][half]);
      log_total[own.offset(row)] = logf(total);
    }
  }
}

// What the gradient needs of a query's whole row.
struct Statistics {
  float peak, log_total, delta;

  static __device__ Statistics of(Share queries, int row, const float* peak, const float* log_total,
                                  const float* delta) {
    if (row >= queries.length) return {};
    return {peak[queries.offset(row)], log_total[queries.offset(row)], delta[queries.offset(row)]};
  }

  // Turns a score into its weight after dropout, and that weight's gradient into the score's.
  __device__ void differentiate(float& score, float& grad, float dropout_factor) const {
    const float weight = __expf(score - peak - log_total);
    grad = weight * (grad * dropout_factor - delta);
    score = weight * dropout_factor;
  }
};

COOPERATIVE void attention_query_grad(const T* grad, const float* delta, const float* peak,
                                      const float* log_total, const T* query, const T* key,
                                      const T* value, const float* scale, const Mask* mask,
                                      const Counter* seed, const Counter* step, const Counter* ordinal,
                                      const float* probability, int first_draw, AttentionSizes sizes,
                                      MaskStrides strides, T* query_grad) {
  struct Shared {
    Buffer<KEY_SIZE> queries[MMAS_M];
    Buffer<VALUE_SIZE> grads[MMAS_M];
    Stage stages[STAGES];
  }& shared = shared_as<Shared>();
  const Share own = share_of_queries(sizes);
  const Dropout dropout = Dropout::of(seed, step, ordinal, first_draw, probability);
  fetch_own(shared.queries, query, own);
  fetch_own(shared.grads, grad, own);

  Sums<KEY_SIZE> sums;
  Statistics rows[MMAS_M][2];
  FOR_EACH_ROW rows[m][half] = Statistics::of(own, own.first() + own_row(m, half), peak, log_total, delta);
  const auto use = [&](const Stage& stage, int first, Accumulators& scores) {
    Accumulators grads = {};
    dot_rows(grads, shared.grads, stage.values, first);
    FOR_EACH_ROW FOR_EACH_COLUMN(MMAS_N) {
      const float factor = dropout.factor(stage, own_row(m, half), first + own_column(n, side));
      rows[m][half].differentiate(OWN(scores), OWN(grads), factor);
    }
    sums.add(grads, stage.keys, first);
  };
  stream_keys(shared.stages, shared.queries, own, key, value, {sizes, *scale, mask, strides}, dropout, use);
  FOR_EACH_ROW sums.store_row(query_grad, own, m, half, *scale);
}

// The tiles of scores are transposed here: their rows are keys. TILE_M is STEP.
COOPERATIVE void attention_key_grad(const T* grad, const float* delta, const float* peak,
                                    const float* log_total, const T* query, const T* key,
                                    const T* value, const float* scale, const Mask* mask,
                                    const Counter* seed, const Counter* step, const Counter* ordinal,
                                    const float* probability, int first_draw, AttentionSizes sizes,
                                    MaskStrides strides, T* key_grad, T* value_grad) {
  struct Shared {
    Buffer<KEY_SIZE> keys[MMAS_M];
    Buffer<VALUE_SIZE> values[MMAS_M];
    Stage stages[STAGES];
    Statistics columns[STAGES][STEP];
  }& shared = shared_as<Shared>();
  const Share own = share_of(blockIdx.x, sizes.key_heads, sizes.keys);
  const Scoring scoring = {sizes, *scale, mask, strides};
  const Dropout dropout = Dropout::of(seed, step, ordinal, first_draw, probability);
  const int stop = tiles_of(sizes.queries, STEP), start = IS_CAUSAL ? own.tile : 0;
  if (start < stop) fetch_own(shared.keys, key, own), fetch_own(shared.values, value, own);

  Sums<KEY_SIZE> key_sums;
  Sums<VALUE_SIZE> value_sums;
  ROLLED for (int member = 0; member < sizes.group && start < stop; ++member) {
    const int head = own.head * sizes.group + member;
    const Share other = own.on_other_side(head, own.heads * sizes.group, sizes.queries);
    Statistics next = {};  // They wait in registers, so that a step's products hide the time to load them.
    const auto fetch = [&](int step, int stage) {
      rows_of<KEY_SIZE>(query, other).fetch(shared.stages[stage].keys.bytes, step);
      rows_of<VALUE_SIZE>(grad, other).fetch(shared.stages[stage].values.bytes, step);
      if (threadIdx.x < STEP) next = Statistics::of(other, step * STEP + threadIdx.x, peak, log_total, delta);
      if (threadIdx.x < STEP && step == start) shared.columns[stage][threadIdx.x] = next;
      dropout.draw(shared.stages[stage], other, sizes.keys, step * STEP, own.first());
    };
    stream(start, stop, fetch, [&](int step, int index) {
      const Stage& stage = shared.stages[index];
      ROLLED for (int first = 0; first < STEP; first += TILE_N) {
        Accumulators scores = {}, grads = {};
        dot_rows(scores, shared.keys, stage.keys, first);
        scoring.apply<true>(scores, other, step * STEP + first, own.first());
        dot_rows(grads, shared.values, stage.values, first);
        FOR_EACH_COLUMN(MMAS_N) {
          const int column = first + own_column(n, side);
          const Statistics its = shared.columns[index][column];
          FOR_EACH_ROW {
            its.differentiate(OWN(scores), OWN(grads), dropout.factor(stage, column, own_row(m, half)));
          }
        }
        value_sums.add(scores, stage.values, first);
        key_sums.add(grads, stage.keys, first);
      }
      if (threadIdx.x < STEP) shared.columns[index ^ 1][threadIdx.x] = next;
    });
    __syncthreads();
  }
  FOR_EACH_ROW key_sums.store_row(key_grad, own, m, half, *scale);
  FOR_EACH_ROW value_sums.store_row(value_grad, own, m, half, 1);
}
