// Many small kernels in one launch.
//
// - A launch holds jobs that do not depend on each other, and each job has blocks of its own.
// - A job is a chain of stages. A block may read what an earlier stage wrote only if it wrote that itself,
//   so a barrier is all that lies between them.

#include "merged.cuh"

// Python prints this as a switch over the program's kernels. It reads all the arguments of a stage.
__device__ void run_part(int part, int this_block, Arguments& given);

// For each block of the launch: where its job's words start, and which of the job's blocks it is.
struct Job {
  int first_word, stages, block;
};

COOPERATIVE void merged(const Job* jobs, const int* words, const Address* further, const Page& page) {
  const Job job = jobs[blockIdx.x];
  Arguments given = {words + job.first_word, page, further};
  for (int stage = 0; stage < job.stages; ++stage) {
    if (stage > 0) __syncthreads();
    const int part = given.number();
    run_part(part, job.block, given);
  }
}

// Stores a page of the addresses that did not fit among the arguments of `merged`.
COOPERATIVE void note_addresses(int first, int count, int* further, const Page& page) {
  Address* addresses = reinterpret_cast<Address*>(further);
  for (int k = threadIdx.x; k < count; k += MAX_THREADS) addresses[first + k] = page.at[k];
}
