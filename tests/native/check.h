#pragma once

#include <cstdio>
#include <cstdlib>

#define CHECK(condition)                                        \
  if (!(condition)) {                                           \
    std::printf("line %d: failed: %s\n", __LINE__, #condition); \
    std::exit(1);                                               \
  }
