#pragma once

#include <vector>

#include "kernels/map_check.h"

namespace popxl {

// Makes one step of a float32 Adam update, so that its divisions run while its four streams arrive from
// memory. No value changes. `scalar` says which values are the same along a row.
void fuse_adam(CheckedMap& map, const std::vector<bool>& scalar);

}  // namespace popxl
