// Launch with `copy.blocks` blocks of kStridedBlock threads.
#include "sdmacoll/strided.h"

SDMACOLL_KERNEL void sdmacoll_copy_strided(const sdmacoll::Strided copy) {
  using namespace sdmacoll;
  if (copy.unit == 8) copy_units<u64>(copy);
  if (copy.unit == 4) copy_units<u32>(copy);
  if (copy.unit == 2) copy_units<unsigned short>(copy);
  if (copy.unit == 1) copy_units<u8>(copy);
}
