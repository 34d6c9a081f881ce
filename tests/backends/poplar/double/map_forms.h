// The trees that `popops::map` works on.
#pragma once

#include "internal.h"

namespace mock {

#define MOCK_ENUMERATOR(Name, ...) Name,
#define MOCK_ALL(X) MOCK_UNARY(X) MOCK_BINARY(X) MOCK_TERNARY(X) X(PlaceHolder) X(Const) X(Cast)
enum class Code { MOCK_ALL(MOCK_ENUMERATOR) };

// An expression whose types have been inferred.
struct Term {
  Code code;
  Type type;
  std::vector<Term> arguments;
  long double number;  // of a constant or a placeholder
};

bool isPredicate(Code code);

// The term that PopLibs would run. It fails if the term is illegal in the form that it gets, or meets a fault
// of that form. The operands are not yet broadcast.
Term asRun(const Op& op, Term term, const std::vector<Tensor>& ts, Options options, const Tensor* out,
           bool isInPlace);

}  // namespace mock
