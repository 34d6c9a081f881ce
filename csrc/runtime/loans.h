// Entries of remote buffers that stay in the host's arrays, which the engine only reads.
#pragma once

#include <cstdint>
#include <span>

namespace popxl {

struct Loan {
  std::span<char> memory;  // whole entries, end to end
  int64_t first_entry = 0;
  std::span<char> file;  // if not empty, an unwritten mapping of a file that holds `memory`

  // Throws unless the loan has this entry, suitably aligned.
  std::span<char> entry(int64_t index, int64_t bytes, int64_t alignment) const;

  // Leaves an entry's pages in the file until they are next read.
  void release(std::span<char> entry) const;
};

}  // namespace popxl
