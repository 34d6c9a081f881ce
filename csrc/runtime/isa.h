// Chooses among the copies of kernels/simd, which is compiled once per instruction set.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace popxl {

enum class Isa { Baseline, Avx2, Avx512 };

// The most float32 lanes that any set has. Memory that is padded to whole vectors is padded to this.
inline constexpr int64_t kWidestVector = 16;

// The names of the sets that this processor runs, narrowest first. The baseline is "sse2" or "neon".
std::vector<std::string> supported_isas();

// The widest supported set, unless overridden. A kernel keeps the set that was active when it was built.
Isa active_isa();
std::string active_isa_name();
void set_active_isa(const std::string& name);

}  // namespace popxl

// Declares `Result name(parameters)` in each set's namespace, and a `popxl::name` that calls the active one.
#if defined(__x86_64__)
#define POPXL_DISPATCH(Result, name, ...)                                             \
  namespace baseline {                                                                \
  Result name(__VA_ARGS__);                                                           \
  }                                                                                   \
  namespace avx2 {                                                                    \
  Result name(__VA_ARGS__);                                                           \
  }                                                                                   \
  namespace avx512 {                                                                  \
  Result name(__VA_ARGS__);                                                           \
  }                                                                                   \
  Result name(const auto&... args) {                                                  \
    if (active_isa() == Isa::Avx512) return avx512::name(args...);                    \
    return active_isa() == Isa::Avx2 ? avx2::name(args...) : baseline::name(args...); \
  }
#else
#define POPXL_DISPATCH(Result, name, ...) \
  namespace baseline {                    \
  Result name(__VA_ARGS__);               \
  }                                       \
  using baseline::name;
#endif
