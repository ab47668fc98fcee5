// Launch with `header.blocks` blocks of kBlockThreads threads. It compiles as HIP, as CUDA and as
// host C++.
#include "sdmacoll/collective.h"

SDMACOLL_KERNEL SDMACOLL_MOST_THREADS(sdmacoll::kBlockThreads) void sdmacoll_collective(
    const sdmacoll::Launch launch) {
  using namespace sdmacoll;
  SDMACOLL_SHARED BlockState block;
  const LaunchHeader header = launch.header;
  if (thread_index() < header.count) block.ops[thread_index()] = launch.ops[thread_index()];
  Collective{header, block}.run();
}
