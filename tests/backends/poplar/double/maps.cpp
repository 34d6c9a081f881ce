// Elementwise expressions. Where C leaves a result undefined the double fails, and Max and Min drop NaN.
#include "internal.h"

namespace popops::expr {

#define MOCK_DEFINE_1(Name, ...) \
  Name::Name(const Expr& a) : Expr{#Name, {&a}} {}
#define MOCK_DEFINE_2(Name, ...) \
  Name::Name(const Expr& a, const Expr& b) : Expr{#Name, {&a, &b}} {}
#define MOCK_DEFINE_3(Name, ...) \
  Name::Name(const Expr& a, const Expr& b, const Expr& c) : Expr{#Name, {&a, &b, &c}} {}
MOCK_UNARY(MOCK_DEFINE_1)
MOCK_BINARY(MOCK_DEFINE_2)
MOCK_TERNARY(MOCK_DEFINE_3)

using Wide = long double;
PlaceHolder::PlaceHolder(unsigned index) : Expr{"PlaceHolder", {}, nullptr, Wide(index)} {}
Const::Const(bool x) : Expr{"Const", {}, &poplar::BOOL, Wide(x)} {}
Const::Const(int x) : Expr{"Const", {}, &poplar::INT, Wide(x)} {}
Const::Const(unsigned x) : Expr{"Const", {}, &poplar::UNSIGNED_INT, Wide(x)} {}
Const::Const(long long x) : Expr{"Const", {}, &poplar::LONGLONG, Wide(x)} {}
Const::Const(unsigned long long x) : Expr{"Const", {}, &poplar::UNSIGNED_LONGLONG, Wide(x)} {}
Const::Const(float x) : Expr{"Const", {}, &poplar::FLOAT, x} {}
ConstHalf::ConstHalf(float x) : Expr{"Const", {}, &poplar::HALF, x} {}
Cast::Cast(const Expr& x, const poplar::Type& type) : Expr{"Cast", {&x}, &type} {}
const PlaceHolder _1(1), _2(2), _3(3), _4(4), _5(5), _6(6), _7(7), _8(8), _9(9), _10(10), _11(11), _12(12),
    _13(13), _14(14), _15(15), _16(16), _17(17), _18(18), _19(19), _20(20);

}  // namespace popops::expr

namespace mock {

using popops::expr::Expr;
using Signed = std::int64_t;

#define MOCK_ENUMERATOR(Name, ...) Name,
#define MOCK_ENTRY(Name, ...) {#Name, Code::Name},
#define MOCK_ALL(X) MOCK_UNARY(X) MOCK_BINARY(X) MOCK_TERNARY(X) X(PlaceHolder) X(Const) X(Cast)
enum class Code { MOCK_ALL(MOCK_ENUMERATOR) };

// An expression whose types have been checked.
struct Term {
  Code code;
  Type type;
  std::vector<Term> arguments;
  Bits constant;
  Tensor operand;
};

// The kinds of type that an operation takes.
static const char* kindsOf(Code code) {
  using C = Code;
  switch (code) {
    case C::Select:
    case C::Equal:
    case C::NotEqual:
      return "bsuf";
    case C::Add:
    case C::Sub:
    case C::Mul:
    case C::Divide:
    case C::Rem:
    case C::Max:
    case C::Min:
    case C::Lt:
    case C::Gt:
    case C::Gte:
      return "suf";
    case C::BitwiseAnd:
    case C::BitwiseOr:
    case C::BitwiseXor:
    case C::BitwiseNot:
    case C::Shl:
    case C::Shr:
      return "su";
    case C::Abs:
    case C::Neg:
      return "sf";
    case C::ShrSE:
      return "s";
    case C::And:
    case C::Or:
    case C::Not:
      return "b";
    default:
      return "f";
  }
}

static bool isPredicate(Code code) {
  using C = Code;
  return code == C::Equal || code == C::NotEqual || code == C::Lt || code == C::Gt || code == C::Gte ||
         code == C::IsNaN || code == C::IsInf || code == C::IsFinite;
}

static Term checked(const Op& op, const Expr& e, const std::vector<Tensor>& ts) {
  static const std::map<std::string, Code> codes = {MOCK_ALL(MOCK_ENTRY)};
  const Code code = codes.at(e.name);
  if (code == Code::Const) return {code, *e.type, {}, encoded(e.number, *e.type)};
  if (code == Code::PlaceHolder) {
    op.require(e.number >= 1 && e.number <= ts.size(), "a placeholder has no operand");
    return {code, ts[e.number - 1].elementType(), {}, 0, ts[e.number - 1]};
  }
  std::vector<Term> arguments;
  bool hasTensor = false;
  for (const Expr* argument : e.arguments) {
    if (argument) hasTensor |= arguments.emplace_back(checked(op, *argument, ts)).code != Code::Const;
  }
  op.require(hasTensor, "an operation has only constants");
  const Type type = arguments[0].type;
  if (code == Code::Cast) {
    op.require(e.type->size < 8 || type.kind != 'f', "a cast to 64 bits needs an integral type");
    return {code, *e.type, arguments};
  }
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    const Type wanted = code == Code::Select && i == 2 ? BOOL : type;
    op.require(arguments[i].type == wanted, (std::string(e.name) + " is given the wrong types").c_str());
  }
  const bool isNarrow = type.size < 4 && (type.kind == 's' || type.kind == 'u');
  op.require(std::strchr(kindsOf(code), type.kind) && !isNarrow,
             (std::string(e.name) + " does not take the type " + type.name).c_str());
  return {code, isPredicate(code) ? BOOL : type, arguments};
}

#define MOCK_CASE(Name, value) \
  case Code::Name:             \
    return value;

static double onFloats(Code code, double a, double b, double c) {
  // clang-format off
  switch (code) {
    case Code::Add: return a + b;
    case Code::Sub: return a - b;
    case Code::Mul: return a * b;
    case Code::Divide: return a / b;
    case Code::Rem: return std::fmod(a, b);
    case Code::Max: return std::fmax(a, b);
    case Code::Min: return std::fmin(a, b);
    case Code::Clamp: return std::fmin(std::fmax(a, b), c);
    case Code::Equal: return a == b;
    case Code::NotEqual: return a != b;
    case Code::Lt: return a < b;
    case Code::Gt: return a > b;
    case Code::Gte: return a >= b;
    case Code::Abs: return std::fabs(a);
    case Code::Neg: return -a;
    MOCK_UNARY_ON_FLOATS(MOCK_CASE)
    MOCK_BINARY_ON_FLOATS(MOCK_CASE)
    default: fail("the double lacks an operation on floats");
  }
  // clang-format on
}

static Bits onIntegers(Code code, const Type& type, Bits a, Bits b) {
  const bool isSigned = type.kind == 's';
  const Signed x = integer(a, type), y = integer(b, type);
  const bool isLess = isSigned ? x < y : a < b;
  if (code == Code::Divide || code == Code::Rem) {
    require(b, "an integer is divided by zero");
    require(!isSigned || y != -1 || a != Bits(1) << (8 * type.size - 1), "a division overflows");
  }
  if (code == Code::Shl || code == Code::Shr || code == Code::ShrSE)
    require(b < 8 * type.size, "a shift is too long");
  // clang-format off
  switch (code) {
    case Code::Add: return a + b;
    case Code::Sub: return a - b;
    case Code::Mul: return a * b;
    case Code::Divide: return isSigned ? x / y : a / b;
    case Code::Rem: return isSigned ? x % y : a % b;
    case Code::Max: return isLess ? b : a;
    case Code::Min: return isLess ? a : b;
    case Code::Equal: return a == b;
    case Code::NotEqual: return a != b;
    case Code::Lt: return isLess;
    case Code::Gt: return !isLess && a != b;
    case Code::Gte: return !isLess;
    case Code::Abs: return x < 0 ? -a : a;
    case Code::Neg: return -a;
    case Code::And: case Code::BitwiseAnd: return a & b;
    case Code::Or: case Code::BitwiseOr: return a | b;
    case Code::BitwiseXor: return a ^ b;
    case Code::BitwiseNot: return ~a;
    case Code::Not: return !a;
    case Code::Shl: return a << b;
    case Code::Shr: return a >> b;
    case Code::ShrSE: return x >> b;
    default: fail("the double lacks an operation on integers");
  }
  // clang-format on
}

static Bits converted(Bits bits, const Type& from, const Type& to) {
  if (from.kind == 'f') return encoded(number(bits, from), to);
  if (to.kind == 's' || to.kind == 'u') return wrapped(integer(bits, from), to);
  return from.kind == 's' ? encoded(integer(bits, from), to) : encoded(bits, to);
}

// Both sides of a Select are computed, as a vector unit would.
static std::vector<Bits> evaluated(const Term& term, const Memory& memory, std::size_t size) {
  if (term.code == Code::Const) return std::vector<Bits>(size, term.constant);
  if (term.code == Code::PlaceHolder) return memory.bits(term.operand);
  std::vector<Bits> values[3];
  const std::size_t count = term.arguments.size();
  for (std::size_t i = 0; i < count; ++i) values[i] = evaluated(term.arguments[i], memory, size);
  Bits* a = values[0].data();
  const Bits *b = values[count > 1].data(), *c = values[count - 1].data();
  const Type type = term.arguments[0].type;
  for (std::size_t i = 0; i < size; ++i) {
    if (term.code == Code::Select) {
      a[i] = c[i] ? a[i] : b[i];
    } else if (term.code == Code::Cast) {
      a[i] = converted(a[i], type, term.type);
    } else if (type.kind == 'f') {
      a[i] =
          encoded(onFloats(term.code, number(a[i], type), number(b[i], type), number(c[i], type)), term.type);
    } else {
      a[i] = wrapped(onIntegers(term.code, type, a[i], b[i]), term.type);
    }
  }
  return std::move(values[0]);
}

static Tensor broadcastTo(const Op& op, Tensor t, const Sizes& shape) {
  while (t.rank() < shape.size()) t = t.expand({0});
  for (unsigned axis = 0; axis < shape.size(); ++axis) {
    op.require(t.dim(axis) == shape[axis] || t.dim(axis) == 1, "the operands do not broadcast");
    if (t.dim(axis) != shape[axis]) t = t.broadcast(shape[axis], axis);
  }
  return t;
}

// Writes to `out`, or to a new tensor. Only the operands from `firstApart` on must not overlap `out`.
static Tensor mapInto(const Op& op, const Expr& e, std::vector<Tensor> ts, const Tensor* out, Prog prog,
                      std::size_t firstApart = 0) {
  op.require(!ts.empty(), "it needs an operand");
  Sizes shape;
  for (std::size_t i = 0; i < ts.size(); ++i) {
    op.reads(ts[i]);
    op.require(!out || i < firstApart || !overlap(ts[i], *out), "an operand overlaps the output");
    if (shape.size() < ts[i].rank()) shape.insert(shape.begin(), ts[i].rank() - shape.size(), 1);
    std::size_t axis = shape.size() - ts[i].rank();
    for (std::size_t size : of(ts[i]).shape) shape[axis] = std::max(shape[axis], size), ++axis;
  }
  for (Tensor& t : ts) t = broadcastTo(op, t, shape);
  const Term term = checked(op, e, ts);
  const Tensor result = out ? *out : op.result(term.type, shape);
  op.writes(result, {term.type});
  op.require(result.shape() == shape, "the output has another shape than the operands");
  op.add(prog, [=](Memory& memory) { memory.set(result, evaluated(term, memory, result.numElements())); });
  return result;
}

static void countFrom(const Op& op, T t, const Type& type, double start, Prog prog) {
  op.writes(t, {type});
  op.require(t.rank() == 1, "the double counts only along a vector");
  op.add(prog, [=](Memory& memory) {
    Numbers numbers;
    while (numbers.size() < t.numElements()) numbers.push_back(start + numbers.size());
    memory.set(t, numbers);
  });
}

}  // namespace mock

namespace popops {

Tensor map(Graph& graph, const expr::Expr& e, Tensors ts, Prog prog, Debug debug, Options) {
  return mapInto(Op(graph, "popops", "map", debug), e, ts.list(), nullptr, prog);
}

void mapInPlace(Graph& graph, const expr::Expr& e, Tensors ts, Prog prog, Debug debug, Options) {
  mapInto(Op(graph, "popops", "mapInPlace", debug), e, ts.list(), ts.first, prog, 1);
}

void mapWithOutput(Graph& graph, const expr::Expr& e, Tensors ts, T out, Prog prog, Debug debug, Options) {
  mapInto(Op(graph, "popops", "mapWithOutput", debug), e, ts.list(), &out, prog);
}

Tensor cast(Graph& graph, T t, const Type& type, Prog prog, Debug debug) {
  return mapInto(Op(graph, "popops", "cast", debug), expr::Cast(expr::_1, type), {t}, nullptr, prog);
}

void zero(Graph& graph, T t, Prog prog, Debug debug) {
  const Op op(graph, "popops", "zero", debug);
  op.writes(t, {FLOAT, HALF, INT, UNSIGNED_INT});
  op.add(prog, [=](Memory& memory) { memory.set(t, std::vector<Bits>(t.numElements())); });
}

void iota(Graph& graph, T t, int start, Prog prog, Debug debug) {
  countFrom(Op(graph, "popops", "iota", debug), t, INT, start, prog);
}

void iota(Graph& graph, T t, unsigned start, Prog prog, Debug debug) {
  countFrom(Op(graph, "popops", "iota", debug), t, UNSIGNED_INT, start, prog);
}

}  // namespace popops
