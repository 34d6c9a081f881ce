// PopLibs optimises a map, and then writes one fused codelet for it or runs it stepwise with stock vertices.
// The two forms take different types and have different faults. The double rejects what would meet a fault.
#include "map_forms.h"

#include <cstdio>

namespace mock {

using C = Code;
using Terms = std::vector<const Term*>;

constexpr double kMostVisits = 1 << 16;  // by the optimiser, which takes about a second for a million

template <class Item>
static bool isAmong(Item item, std::initializer_list<Item> items) {
  return std::find(items.begin(), items.end(), item) != items.end();
}

bool isPredicate(Code code) {
  return isAmong(code, {C::Equal, C::NotEqual, C::Lt, C::Gt, C::Gte, C::IsNaN, C::IsInf, C::IsFinite});
}

static void reject(const Op& op, const std::string& message) { op.require(false, message.c_str()); }

static void listTerms(const Term& term, Terms& all) {
  all.push_back(&term);
  for (const Term& argument : term.arguments) listTerms(argument, all);
}

// The optimiser.

static double visits(const Term& term) {
  double count = 1;
  for (std::size_t i = 0; i < term.arguments.size(); ++i)
    count += visits(term.arguments[i]) * (i == 1 && term.arguments.size() == 2 ? 2 : 1);
  return count;
}

static void optimise(const Op& op, Term& term) {
  std::vector<Term>& xs = term.arguments;
  for (Term& argument : xs) optimise(op, argument);
  if (xs.size() != 2 || (xs[0].code != C::Const && xs[1].code != C::Const)) return;
  const bool isRight = xs[1].code == C::Const;
  const long double n = xs[isRight].number;
  if (xs[0].type.size == 8 && double(n) != n) reject(op, "the optimiser cannot hold a constant in a double");
  const Code code = term.code;
  if (!isRight && code != C::Add && code != C::Mul) return;
  auto become = [&](Code unary) { term.code = unary, xs.erase(xs.begin() + isRight); };
  if (n == 0 && isAmong(code, {C::Add, C::Sub, C::Shl, C::Shr})) return become(C::Cast);
  if (n == 1 && isAmong(code, {C::Mul, C::Divide})) return become(C::Cast);
  if (code == C::Pow && isAmong<long double>(n, {0.5, -0.5, -1, 2}))
    return become(n == 2 ? C::Square : n == -1 ? C::Inv : n > 0 ? C::Sqrt : C::Rsqrt);
  if (term.type != UNSIGNED_INT || n < 1 || n != std::ldexp(1, std::ilogb(n))) return;
  if (code == C::Divide) term.code = C::Shr, xs[1].number = std::ilogb(n);
  if (code == C::Rem) term.code = C::BitwiseAnd, xs[1].number = n - 1;
}

// The choice of a form.

// b: bool, f: floats, c and s: 8 and 16 bits, i and u: 32 bits, I and U: 64 bits.
static char letterOf(const Type& type) {
  if (type.kind == 'b' || type.kind == 'f') return type.kind;
  return type.size < 4 ? "cs"[type.size - 1] : (type.kind == 's' ? "iI" : "uU")[type.size / 8];
}

static bool canFuse(const Terms& terms, const std::vector<Tensor>& operands) {
  for (const Term* term : terms) {
    if (std::strchr("cs", letterOf(term->type))) return false;
    if (term->code == C::Const && !std::isfinite(term->number)) return false;
  }
  const Sizes* shape = nullptr;
  for (T t : operands) {
    if (t.numElements() == 1) continue;
    if ((shape && *shape != of(t).shape) || repeats(t)) return false;
    shape = &of(t).shape;
  }
  return true;
}

static bool isWorthFusing(const Terms& terms, const std::vector<Tensor>& operands) {
  Terms operations, constants;
  for (const Term* term : terms) {
    if (term->code != C::PlaceHolder) (term->code == C::Const ? constants : operations).push_back(term);
  }
  if (operations.size() != 1) return operations.size() > 1;
  if (std::any_of(operands.begin(), operands.end(), [](T t) { return t.numElements() > 1; })) return false;
  if (constants.empty()) return isAmong(operations[0]->code, {C::Add, C::Sub, C::Mul, C::Equal});
  return constants.size() == 1 && isAmong<long double>(std::fabs(constants[0]->number), {0, 0.5, 1, 2});
}

// Each form's types and faults.

static const char* lettersOf(const Term& term, bool isFused) {
  // clang-format off
  switch (term.code) {
    case C::Add: case C::Sub: case C::Mul: case C::Divide: case C::Rem: case C::Max: case C::Min: return "fiuIU";
    case C::Lt: case C::Gt: case C::Gte: return "fiuIUb";
    case C::Equal: case C::NotEqual: return "fiuIUbs";
    case C::BitwiseAnd: case C::BitwiseOr: case C::BitwiseXor: case C::BitwiseNot: return "iuIUs";
    case C::Shl: case C::Shr: return "iuIU";
    case C::ShrSE: return "iI";
    case C::And: case C::Or: case C::Not: return "b";
    case C::Abs: case C::Neg: return "fiI";
    case C::Pow: case C::Sqrt: return isFused ? "f" : "fi";
    case C::Square: return "fiu";
    case C::Select: return isFused ? "fiuIUb" : "fiub";
    case C::Clamp: return "fi";
    case C::Cast: return isFused ? "fiuIUb" : term.type.size == 8 ? "iuIUbsc" : "fiubsc";
    default: return "f";
  }
  // clang-format on
}

#define MOCK_NAME(Name, ...) #Name,

static void checkTerm(const Op& op, const Term& term, bool isFused) {
  static const char* const names[] = {MOCK_ALL(MOCK_NAME)};
  if (isFused && term.code == C::Const && term.type == FLOAT) {
    char digits[32];
    std::snprintf(digits, sizeof digits, "%.9g", float(term.number));
    if (std::strchr(digits, 'e') && !std::strchr(digits, '.'))
      reject(op, std::string("the fused codelet does not compile: it has the literal ") + digits + ".f");
  }
  if (term.arguments.empty()) return;
  const Type& type = term.arguments[0].type;
  if (!std::strchr(lettersOf(term, isFused), letterOf(type))) {
    reject(op, std::string(isFused ? "fused, " : "stepwise, ") + names[int(term.code)] +
                   " does not take the type " + type.name);
  }
  if (type.size == 8 && term.code == C::Shr) reject(op, "Shr cuts a 64-bit operand to 32 bits");
  if (type.size == 8 && term.code == C::Rem && !isFused)
    reject(op, "stepwise, Rem holds a 64-bit quotient in 32 bits");
}

// Whether a fused codelet takes this bool for a float.
static bool isMistyped(const Term& term) {
  if (term.code == C::Select) return isMistyped(term.arguments[0]) || isMistyped(term.arguments[1]);
  return term.code == C::Not ? isMistyped(term.arguments[0]) : term.code == C::IsNaN || term.code == C::IsInf;
}

// The steps overwrite `_1` if its last use is the leftmost leaf.
static void checkStepsInPlace(const Op& op, const Terms& terms) {
  auto isTarget = [](const Term* term) { return term->code == C::PlaceHolder && term->number == 1; };
  const auto leaf =
      std::find_if(terms.begin(), terms.end(), [](auto term) { return term->arguments.empty(); });
  if (!isTarget(*leaf) || std::any_of(leaf + 1, terms.end(), isTarget)) return;
  for (const Term* term : Terms(terms.begin(), leaf)) {
    if (term->code == C::Cast) reject(op, "stepwise, the update is lost: a Cast encloses _1");
    if (isPredicate(term->code) && term->arguments[0].type != BOOL)
      reject(op, "stepwise, no vertex compares numbers in place");
  }
}

Term asRun(const Op& op, Term term, const std::vector<Tensor>& ts, Options options, const Tensor* out,
           bool isInPlace) {
#define MOCK_FLAG(key) key "=true", key "=false"
  op.accepts(options, {MOCK_FLAG("enableExpressionOptimizations"), MOCK_FLAG("enableGenerateCodelet"),
                       MOCK_FLAG("forceGenerateCodelet"), MOCK_FLAG("enableVectorBroadcastOptimisations")});
  if (option(options, "enableExpressionOptimizations", "true") == "true") {
    if (visits(term) > kMostVisits)
      reject(op, "the optimiser takes too long on a tree that nests to the right");
    optimise(op, term);
  }
  Terms terms;
  listTerms(term, terms);
  std::vector<Tensor> operands = ts;
  if (out) operands.push_back(*out);
  const bool isForced = option(options, "forceGenerateCodelet", "false") == "true";
  const bool isFused = option(options, "enableGenerateCodelet", "true") == "true" &&
                       (isForced || isWorthFusing(terms, operands)) && canFuse(terms, operands);
  // PopLibs would go stepwise without a word. Failing here holds the generator's choice of a form to the
  // rules.
  if (isForced && !isFused) reject(op, "a codelet is forced, but the map cannot fuse");
  for (const Term* part : terms) checkTerm(op, *part, isFused);
  if (isFused && isMistyped(term)) reject(op, "fused, IsNaN and IsInf give floats");
  if (!isFused && isInPlace) checkStepsInPlace(op, terms);
  return term;
}

}  // namespace mock
