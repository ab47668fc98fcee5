// Launch with `work.blocks` blocks of kReduceBlock threads.
#include "sdmacoll/local_reduce.h"

SDMACOLL_KERNEL void sdmacoll_reduce(const sdmacoll::GpuReduce work) {
  sdmacoll::reduce_share(work);
}
