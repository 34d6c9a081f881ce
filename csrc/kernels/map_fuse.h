// Rewrites a checked map into fewer steps.
#pragma once

#include "kernels/map_program.h"

namespace popxl {

// Joins common runs of cheap steps into one, which saves their trips through the cache. No value changes.
CheckedMap fuse_steps(CheckedMap map, const std::vector<Access>& access);

// Makes one step of a float32 Adam update, so that its divisions run while its four streams arrive from
// memory. No value changes. `scalar` says which values are the same along a row.
void fuse_adam(CheckedMap& map, const std::vector<bool>& scalar);

}  // namespace popxl
