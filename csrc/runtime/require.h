#pragma once

#include <stdexcept>

namespace popxl {

// Refuses a plan while it loads. Python sees a ValueError.
inline void require(bool holds, const char* expectation) {
  if (!holds) throw std::invalid_argument(expectation);
}

}  // namespace popxl
