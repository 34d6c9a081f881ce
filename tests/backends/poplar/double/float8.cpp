// QUARTER. Its metadata has the format in the top bit, and a signed exponent of six bits in the lowest.
#include "internal.h"

namespace poplar {
const Type QUARTER{"quarter", 'q', 1}, QUARTER_METADATA{"quarter metadata", 'm', 1};
}

namespace mock {

constexpr Bits kQuarterNan = 0x80;

// The numbers that the bytes from 0 to 128 would stand for, were the last not the NaN.
static Numbers quarterSizes(const Memory& memory, T t) {
  const Bits metadata = memory.bits(of(t).variables[0]->metadata)[0];
  const int mantissa = metadata >> 7 ? 3 : 2, bias = metadata >> 7 ? 8 : 16;
  const int scale = int(metadata & 31) - int(metadata & 32);
  Numbers sizes;
  for (int code = 0; code <= 128; ++code) {
    const int exponent = code >> mantissa, fraction = code % (1 << mantissa);
    sizes.push_back(std::ldexp(fraction + (exponent ? 1 << mantissa : 0),
                               std::max(exponent, 1) - bias - mantissa + scale));
  }
  return sizes;
}

Numbers quarterNumbers(const Memory& memory, T t) {
  const Numbers sizes = quarterSizes(memory, t);
  Numbers numbers;
  for (Bits byte : memory.bits(t))
    numbers.push_back(byte == kQuarterNan ? NAN : byte >> 7 ? -sizes[byte & 127] : sizes[byte]);
  return numbers;
}

static Bits quarterOf(double number, const Numbers& sizes, const Arithmetic& chip) {
  if (std::isnan(number)) return kQuarterNan;
  const double size = std::fabs(number);
  Bits code = std::upper_bound(sizes.begin(), sizes.end(), size) - sizes.begin() - 1;
  if (code < 128) code = roundedSteps(code + (size - sizes[code]) / (sizes[code + 1] - sizes[code]));
  if (code == 128 && chip.overflow == chip.kNan) return kQuarterNan;
  return std::min<Bits>(code, 127) | (code && number < 0 ? 0x80 : 0);
}

static Tensor withMetadata(const Op& op, T t, T metadata) {
  op.require(t.elementType() == QUARTER, "only QUARTER has metadata");
  op.reads(metadata, QUARTER_METADATA, {});
  of(t).variables[0]->metadata = metadata;
  return t;
}

static void checkOtherEnd(const Op& op, const Type& type) {
  op.require(type == FLOAT || type == HALF, "the double casts QUARTER only to and from floats");
}

Tensor castFromQuarter(Graph& graph, T t, const Type& type, Prog prog, Debug debug) {
  const Op op(graph, "popops", "cast", debug);
  checkOtherEnd(op, type);
  op.reads(t);
  const Tensor out = op.result(type, t.shape());
  op.add(prog, [=](Memory& memory) { memory.set(out, memory.numbers(t)); });
  return out;
}

}  // namespace mock

poplar::Tensor poplar::Graph::clone(const Type& type, const Tensor& metadata, const Tensor& t,
                                    const DebugContext& debug) {
  const mock::Op op(*this, nullptr, "clone", debug);
  op.reads(t);
  op.require(t.isParallelWriteable(), "a clone of a constant or of a broadcast view could not be written");
  return withMetadata(op, op.result(type, t.shape(), mock::mappingOf(t)), metadata);
}

poplar::Tensor popops::cast(Graph& graph, T t, const Type& type, T metadata, Prog prog, Debug debug) {
  const Op op(graph, "popops", "cast", debug);
  checkOtherEnd(op, t.elementType());
  op.reads(t);
  const Tensor out = withMetadata(op, op.result(type, t.shape()), metadata);
  op.add(prog, [=](Memory& memory) {
    const Numbers sizes = quarterSizes(memory, out);
    std::vector<Bits> bytes;
    for (double number : memory.numbers(t)) bytes.push_back(quarterOf(number, sizes, memory.arithmetic));
    memory.set(out, bytes);
  });
  return out;
}
