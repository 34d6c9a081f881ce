// What the executor knows of a kernel: how it is described, built and run.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "runtime/operand.h"
#include "runtime/weight_cache.h"

namespace popxl {

// An input with this slot has no memory: an element's value is offset + sum(index * stride).
inline constexpr int kIndexSlot = -1;

// Values are numbered: the inputs first, then one for each step.
struct MapStep {
  std::string op;
  DType dtype;  // of the result, which is rounded to it
  std::vector<int> args;
};

// A fused elementwise computation. All operands have one shape, and outputs[i] receives value results[i].
// At each position every input is read before any output is written.
struct MapSpec {
  std::vector<Operand> inputs;
  std::vector<MapStep> steps;
  std::vector<int> results;
  std::vector<Operand> outputs;
};

using Attribute = std::variant<int64_t, double, std::string, Dims>;

struct KernelSpec {
  std::string name;
  std::vector<Operand> reads;
  std::vector<Operand> writes;
  std::map<std::string, Attribute> attributes;
  std::optional<MapSpec> map;  // the body of "map", or another kernel's epilogue

  // The executor's, if the attribute "read_only" lists reads that no instruction writes.
  WeightCache* cache = nullptr;

  // Where copies of a read operand may be cached, or null.
  WeightCache* cache_for(int64_t read) const {
    return cache && std::ranges::count(attribute<Dims>("read_only"), read) ? cache : nullptr;
  }

  template <class T>
  const T& attribute(const std::string& key) const {
    const auto found = attributes.find(key);
    const T* value = found == attributes.end() ? nullptr : std::get_if<T>(&found->second);
    if (!value) throw std::invalid_argument("missing or mistyped attribute " + key);
    return *value;
  }
};

// Everything that depends on shapes is settled by the constructor. Replicas share a kernel and may run it at
// the same time, so `run` changes no member.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(Slots slots) const = 0;
};

// For a result without elements.
struct EmptyKernel final : Kernel {
  void run(Slots) const override {}
};

// A factory may assume that operands lie inside their slots, and must `require` everything else.
using KernelFactory = std::unique_ptr<Kernel> (*)(const KernelSpec&);

// The factory of a kernel whose constructor does the checking.
template <class T>
std::unique_ptr<Kernel> construct(const KernelSpec& spec) {
  return std::make_unique<T>(spec);
}

// Define one at namespace scope to offer a kernel under a name.
struct KernelRegistration {
  KernelRegistration(const char* name, KernelFactory factory);
};

std::unique_ptr<Kernel> make_kernel(const KernelSpec& spec);

}  // namespace popxl
