#include "runtime/isa.h"

#include <algorithm>
#include <atomic>

#include "runtime/require.h"

namespace popxl {
namespace {

std::atomic<Isa>& active() {
  static std::atomic<Isa> isa = static_cast<Isa>(supported_isas().size() - 1);
  return isa;
}

}  // namespace

std::vector<std::string> supported_isas() {
#if defined(__x86_64__)
  std::vector<std::string> names = {"sse2"};
  // Every processor with these two also has F16C, which not every compiler can ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
  return names;
#elif defined(__aarch64__)
  return {"neon"};
#else
  return {"generic"};
#endif
}

Isa active_isa() { return active(); }

std::string active_isa_name() { return supported_isas()[static_cast<int>(active_isa())]; }

void set_active_isa(const std::string& name) {
  const std::vector<std::string> names = supported_isas();
  const auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), "this processor does not run that instruction set");
  active() = static_cast<Isa>(found - names.begin());
}

}  // namespace popxl
