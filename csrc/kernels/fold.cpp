// Launch with `fold.blocks` blocks of kFoldBlock threads.
#include "sdmacoll/fold.h"

SDMACOLL_KERNEL void sdmacoll_fold(const sdmacoll::GpuFold fold) { sdmacoll::fold_share(fold); }
