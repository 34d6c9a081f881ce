#include "runtime/kernel.h"

#include <unordered_map>

#include "runtime/require.h"

namespace popxl {
namespace {

std::unordered_map<std::string, KernelFactory>& factories() {
  static std::unordered_map<std::string, KernelFactory> by_name;
  return by_name;
}

}  // namespace

KernelRegistration::KernelRegistration(const char* name, KernelFactory factory) {
  factories()[name] = factory;
}

std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec) {
  try {
    const auto found = factories().find(spec.name);
    require(found != factories().end(), "no kernel has this name");
    return found->second(spec);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(spec.name + ": " + error.what());
  }
}

}  // namespace popxl
