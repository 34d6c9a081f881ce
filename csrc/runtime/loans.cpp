#include "runtime/loans.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "runtime/require.h"

namespace popxl {
namespace {

// A smaller entry costs more to map again than it is worth.
constexpr size_t kLeastReleased = 64 * 1024;
// A page fault may map this much around the page that was read.
constexpr uintptr_t kFaultBytes = 2 << 20;

uintptr_t number(const char* address) { return reinterpret_cast<uintptr_t>(address); }
uintptr_t down(uintptr_t address, uintptr_t unit) { return address / unit * unit; }
uintptr_t up(uintptr_t address, uintptr_t unit) { return down(address + unit - 1, unit); }

}  // namespace

std::span<char> Loan::entry(int64_t index, int64_t bytes, int64_t alignment) const {
  require(index >= first_entry && index - first_entry < std::ssize(memory) / bytes,
          "an entry lies outside its loan");
  require(number(memory.data()) % alignment == 0, "a loan is misaligned");
  return memory.subspan((index - first_entry) * bytes, bytes);
}

void Loan::release(std::span<char> entry) const {
  if (file.empty() || entry.size() < kLeastReleased) return;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t begin = std::max(down(number(entry.data()), kFaultBytes), up(number(file.data()), page));
  const uintptr_t end = std::min(up(number(entry.data()) + entry.size(), kFaultBytes),
                                 down(number(file.data()) + file.size(), page));
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
}

}  // namespace popxl
