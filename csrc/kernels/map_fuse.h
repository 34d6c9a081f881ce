#pragma once

#include "kernels/map_program.h"

namespace popxl {

// Joins common runs of cheap steps into one, which saves their trips through the cache. No value changes.
CheckedMap fuse_steps(CheckedMap map, const std::vector<Access>& access);

}  // namespace popxl
