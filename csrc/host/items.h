// Copies a grid of equal items.
#pragma once

#include <cstddef>
#include <cstring>

namespace sdmacoll {

struct Grid {
  char* first;
  long long row, column;  // strides, in bytes
};

// A constant width makes each copy a load and a store.
template <size_t kWidth>
void copy_items_of(Grid target, Grid source, size_t rows, size_t columns, size_t width) {
  for (; rows--; target.first += target.row, source.first += source.row) {
    char *to = target.first, *from = source.first;
    for (size_t left = columns; left--; to += target.column, from += source.column) {
      std::memcpy(to, from, kWidth ? kWidth : width);
    }
  }
}

inline void copy_items(Grid target, Grid source, size_t rows, size_t columns, size_t width) {
  if (width == 4) return copy_items_of<4>(target, source, rows, columns, width);
  if (width == 8) return copy_items_of<8>(target, source, rows, columns, width);
  if (width == 16) return copy_items_of<16>(target, source, rows, columns, width);
  copy_items_of<0>(target, source, rows, columns, width);
}

}  // namespace sdmacoll
