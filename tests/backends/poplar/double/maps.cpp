// Elementwise expressions. Where C leaves a result undefined the double fails, and Max and Min drop NaN.
#include "map_forms.h"

namespace popops::expr {

#define MOCK_DEFINE_1(Name, ...) \
  Name::Name(const Expr& a) : Expr{#Name, {new Expr(a)}} {}
#define MOCK_DEFINE_2(Name, ...) \
  Name::Name(const Expr& a, const Expr& b) : Expr{#Name, {new Expr(a), new Expr(b)}} {}
#define MOCK_DEFINE_3(Name, ...)                          \
  Name::Name(const Expr& a, const Expr& b, const Expr& c) \
      : Expr{#Name, {new Expr(a), new Expr(b), new Expr(c)}} {}
MOCK_UNARY(MOCK_DEFINE_1)
MOCK_BINARY(MOCK_DEFINE_2)
MOCK_TERNARY(MOCK_DEFINE_3)

using Wide = long double;
PlaceHolder::PlaceHolder(unsigned index) : Expr{"PlaceHolder", {}, nullptr, Wide(index)} {}
Const::Const(char kind, unsigned size, Wide x) : Expr{"Const", {}, &FLOAT, x} {
  for (const Type* own : {&BOOL, &SIGNED_CHAR, &UNSIGNED_CHAR, &SHORT, &UNSIGNED_SHORT, &INT, &UNSIGNED_INT,
                          &LONGLONG, &UNSIGNED_LONGLONG}) {
    if (own->kind == kind && own->size == size) type = own;
  }
}
ConstHalf::ConstHalf(float x) : Expr{"Const", {}, &poplar::HALF, x} {}
Cast::Cast(const Expr& x, const poplar::Type& type) : Expr{"Cast", {new Expr(x)}, new Type(type)} {}
const PlaceHolder _1(1), _2(2), _3(3), _4(4), _5(5), _6(6), _7(7), _8(8), _9(9), _10(10), _11(11), _12(12),
    _13(13), _14(14), _15(15), _16(16), _17(17), _18(18), _19(19), _20(20);

}  // namespace popops::expr

namespace mock {

using popops::expr::Expr;
using Signed = std::int64_t;

#define MOCK_ENTRY(Name, ...) {#Name, Code::Name},

static Term typed(const Op& op, const Expr& e, const std::vector<Tensor>& ts) {
  static const std::map<std::string, Code> codes = {MOCK_ALL(MOCK_ENTRY)};
  const Code code = codes.at(e.name);
  if (code == Code::Const) return {code, *e.type, {}, e.number};
  if (code == Code::PlaceHolder) {
    op.require(e.number >= 1 && e.number <= ts.size(), "a placeholder has no operand");
    return {code, ts[e.number - 1].elementType(), {}, e.number};
  }
  std::vector<Term> arguments;
  for (const Expr* argument : e.arguments) {
    if (argument) arguments.push_back(typed(op, *argument, ts));
  }
  // A constant takes the type of the tensor beside it.
  const auto first = arguments.begin(), end = arguments.end() - (code == Code::Select);
  const auto tensor = std::find_if(first, end, [](const Term& x) { return x.code != Code::Const; });
  op.require(tensor != end || (code == Code::Select && first[0].type == first[1].type),
             "an operation has only constants");
  const Type type = (tensor == end ? first : tensor)->type;
  for (auto argument = first; argument != arguments.end(); ++argument) {
    const Type wanted = argument == end ? BOOL : type;
    if (argument->code == Code::Const) argument->type = wanted;
    if (argument->type != wanted)
      op.require(false, (std::string(e.name) + " is given the wrong types").c_str());
  }
  return {code, code == Code::Cast ? *e.type : isPredicate(code) ? BOOL : type, std::move(arguments)};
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
    case Code::Square: return a * a;
    MOCK_UNARY_ON_FLOATS(MOCK_CASE)
    MOCK_BINARY_ON_FLOATS(MOCK_CASE)
    default: fail("the double lacks an operation on floats");
  }
  // clang-format on
}

static Bits power(Bits base, Bits exponent) {
  return exponent ? power(base * base, exponent / 2) * (exponent % 2 ? base : 1) : 1;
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
    case Code::Square: return a * a;
    case Code::Pow: return y < 0 ? 0 : power(a, b);
    case Code::Sqrt: return encoded(std::sqrt(float(x)), type);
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
static std::vector<Bits> evaluated(const Term& term, const std::vector<Tensor>& ts, const Memory& memory) {
  const std::size_t size = ts[0].numElements(), count = term.arguments.size();
  if (term.code == Code::Const) return std::vector<Bits>(size, encoded(term.number, term.type));
  if (term.code == Code::PlaceHolder) return memory.bits(ts[term.number - 1]);
  std::vector<Bits> values[3];
  for (std::size_t i = 0; i < count; ++i) values[i] = evaluated(term.arguments[i], ts, memory);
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

// Writes to `out`, or to a new tensor.
static Tensor mapInto(const Op& op, const Expr& e, std::vector<Tensor> ts, Prog prog, Options options,
                      const Tensor* out = nullptr, bool isInPlace = false) {
  op.require(!ts.empty(), "it needs an operand");
  Sizes shape;
  for (std::size_t i = 0; i < ts.size(); ++i) {
    op.reads(ts[i]);
    op.require(!out || (isInPlace && !i) || !overlap(ts[i], *out), "an operand overlaps the output");
    if (shape.size() < ts[i].rank()) shape.insert(shape.begin(), ts[i].rank() - shape.size(), 1);
    std::size_t axis = shape.size() - ts[i].rank();
    for (std::size_t size : of(ts[i]).shape) shape[axis] = std::max(shape[axis], size), ++axis;
  }
  const Term term = asRun(op, typed(op, e, ts), ts, options, out, isInPlace);
  for (Tensor& t : ts) t = broadcastTo(op, t, shape);
  const Tensor result = out ? *out : op.result(term.type, shape);
  op.writes(result, {term.type});
  op.require(result.shape() == shape, "the output has another shape than the operands");
  op.add(prog, [=](Memory& memory) { memory.set(result, evaluated(term, ts, memory)); });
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

Tensor map(Graph& graph, const expr::Expr& e, Tensors ts, Prog prog, Debug debug, Options options) {
  return mapInto(Op(graph, "popops", "map", debug), e, ts.list(), prog, options);
}

void mapInPlace(Graph& graph, const expr::Expr& e, Tensors ts, Prog prog, Debug debug, Options options) {
  mapInto(Op(graph, "popops", "mapInPlace", debug), e, ts.list(), prog, options, ts.first, true);
}

void mapWithOutput(Graph& graph, const expr::Expr& e, Tensors ts, T out, Prog prog, Debug debug,
                   Options options) {
  mapInto(Op(graph, "popops", "mapWithOutput", debug), e, ts.list(), prog, options, &out);
}

Tensor cast(Graph& graph, T t, const Type& type, Prog prog, Debug debug) {
  if (t.elementType() == QUARTER) return castFromQuarter(graph, t, type, prog, debug);
  require(type != QUARTER, "a cast to QUARTER needs metadata");
  return mapInto(Op(graph, "popops", "cast", debug), expr::Cast(expr::_1, type), {t}, prog, {});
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
