// A test double of PopLibs and GCL: the calls that popxl emits, and no others. It is not Graphcore's code.
#pragma once

#include <set>
#include <tuple>

#include "poplar.h"

namespace mock {
struct LookupPlan;
using Debug = const poplar::DebugContext&;
using Options = const poplar::OptionFlags&;
using Prog = poplar::program::Sequence&;
using T = const poplar::Tensor&;
using poplar::Graph, poplar::Sizes, poplar::Tensor, poplar::Type;
}  // namespace mock

namespace poputil {
using namespace mock;
struct poplibs_error : std::runtime_error {
  using std::runtime_error::runtime_error;
};
void mapTensorLinearlyWithOffset(Graph&, T t, unsigned offset, bool ascending = true);
Tensor createBroadcastOperand(Graph&, T full, const Type&, unsigned dim, bool dither = false, Debug = {});
Tensor duplicate(Graph&, T t, Prog, Debug = {});
Tensor copyToIpu(Graph& top, T t, Prog, unsigned ipu, Debug = {});
}  // namespace poputil

namespace popops {
using namespace mock;

namespace expr {

// An expression has copies of its arguments. They are never freed, so that it needs no destructor.
struct Expr {
  const char* name;
  const Expr* arguments[3] = {};
  const poplar::Type* type = nullptr;
  long double number = 0;
};

struct PlaceHolder : Expr {
  explicit PlaceHolder(unsigned index);
};
extern const PlaceHolder _1, _2, _3, _4, _5, _6, _7, _8, _9, _10, _11, _12, _13, _14, _15, _16, _17, _18, _19,
    _20;

struct Any : Expr {
  Any(const Expr& e) : Expr(e) {}
};

struct Const : Expr {
  template <class V>
  explicit Const(V x)
      : Const(V(2) == V(1)     ? 'b'
              : V(0.5) != V(0) ? 'f'
              : V(-1) < V(1)   ? 's'
                               : 'u',
              sizeof x, x) {}

 private:
  Const(char kind, unsigned size, long double x);
};
struct ConstHalf : Expr {
  explicit ConstHalf(float);
};
struct Cast : Expr {
  Cast(const Expr& x, const poplar::Type& type);
};

// clang-format off
// The functions that take only floats, each with its value for the operands `a` and `b`. One row adds one.
#define MOCK_UNARY_ON_FLOATS(X) \
  X(Ceil, std::ceil(a)) \
  X(Cos, std::cos(a)) \
  X(Erf, std::erf(a)) \
  X(Exp, std::exp(a)) \
  X(Exp2, std::exp2(a)) \
  X(Expm1, std::expm1(a)) \
  X(Floor, std::floor(a)) \
  X(GeluErf, a * std::erfc(-a / std::sqrt(2.0)) / 2) \
  X(Inv, 1 / a) \
  X(IsFinite, std::isfinite(a)) \
  X(IsInf, std::isinf(a)) \
  X(IsNaN, std::isnan(a)) \
  X(Log, std::log(a)) \
  X(Log1p, std::log1p(a)) \
  X(NearbyInt, std::nearbyint(a)) \
  X(Rsqrt, 1 / std::sqrt(a)) \
  X(Sigmoid, 1 / (1 + std::exp(-a))) \
  X(Sin, std::sin(a)) \
  X(Sqrt, std::sqrt(a)) \
  X(Tanh, std::tanh(a)) \
  X(Trunc, std::trunc(a))
#define MOCK_BINARY_ON_FLOATS(X) \
  X(Pow, std::pow(a, b))
#define MOCK_UNARY(X) MOCK_UNARY_ON_FLOATS(X) X(Abs) X(BitwiseNot) X(Neg) X(Not) X(Square)
#define MOCK_BINARY(X) MOCK_BINARY_ON_FLOATS(X) X(Add) X(Sub) X(Mul) X(Divide) X(Rem) X(Max) X(Min) X(Equal) \
  X(NotEqual) X(Lt) X(Gt) X(Gte) X(And) X(Or) X(BitwiseAnd) X(BitwiseOr) X(BitwiseXor) X(Shl) X(Shr) X(ShrSE)
#define MOCK_TERNARY(X) X(Select) X(Clamp)
#define MOCK_DECLARE_1(Name, ...) struct Name : Expr { Name(const Expr &); };
#define MOCK_DECLARE_2(Name, ...) struct Name : Expr { Name(const Expr &, const Expr &); };
#define MOCK_DECLARE_3(Name, ...) struct Name : Expr { Name(const Expr &, const Expr &, const Expr &); };
MOCK_UNARY(MOCK_DECLARE_1) MOCK_BINARY(MOCK_DECLARE_2) MOCK_TERNARY(MOCK_DECLARE_3)
// clang-format on

}  // namespace expr

void addCodelets(Graph&);

// The operands are a std::vector<Tensor> in PopLibs. This accepts the same arguments, and compiles faster.
using Tensors = poplar::ArrayRef<Tensor>;
Tensor map(Graph&, const expr::Expr&, Tensors ts, Prog, Debug = {}, Options = {});
void mapInPlace(Graph&, const expr::Expr&, Tensors ts, Prog, Debug = {}, Options = {});
void mapWithOutput(Graph&, const expr::Expr&, Tensors ts, T out, Prog, Debug = {}, Options = {});
Tensor cast(Graph&, T t, const Type& type, Prog, Debug = {});
Tensor cast(Graph&, T t, const Type& type, T metadata, Prog, Debug = {});
void zero(Graph&, T t, Prog, Debug = {});
void iota(Graph&, T t, int start, Prog, Debug = {});
void iota(Graph&, T t, unsigned start, Prog, Debug = {});

enum class Operation { ADD, MUL, MAX, MIN, LOGICAL_AND, LOGICAL_OR };
struct ReduceParams {
  ReduceParams(Operation operation) : operation(operation) {}
  Operation operation;
};
Tensor reduce(Graph&, T t, const Type& outType, const Sizes& axes, ReduceParams, Prog, Debug = {},
              Options = {});

class SlicePlan {
 public:
  const mock::LookupPlan* chosen = nullptr;
};
namespace embedding {
SlicePlan plan(const Graph&, const Type&, std::size_t rows, std::size_t columns, const Sizes& lookups,
               Options);
SlicePlan plan(const Graph&, const Type&, std::size_t groups, std::size_t rows, std::size_t columns,
               const Sizes& lookups, Options);
}  // namespace embedding
using Plan = const SlicePlan&;
Tensor createSliceableTensor(Graph&, const Type&, const Sizes& shape, const Sizes& dims, const Sizes& sizes,
                             std::size_t minGrainSize = 0, Debug = {});
Tensor createSliceableTensor(Graph&, const Type&, const Sizes& shape, const Sizes& dims, const Sizes& sizes,
                             Plan, Options, Debug = {});
Tensor createGroupedSliceableTensor(Graph&, const Type&, std::size_t groups, const Sizes& shape,
                                    const Sizes& dims, const Sizes& sizes, Plan, Options, Debug = {});
Tensor dynamicSlice(Graph&, T t, T offset, const Sizes& dims, const Sizes& sizes, Prog, Debug = {},
                    Options = {});
void dynamicUpdate(Graph&, T t, T update, T offset, const Sizes& dims, const Sizes& sizes, Prog, Debug = {},
                   Options = {});
using Slice = Tensor(Graph&, T t, T offsets, const Sizes& dims, const Sizes& sizes, Prog, Plan, Options,
                     Debug);
using Update = void(Graph&, T t, T updates, T offsets, const Sizes& dims, const Sizes& sizes, Prog, Plan,
                    Options, Debug);
using ScaledUpdate = void(Graph&, T t, T updates, T offsets, T scale, const Sizes& dims, const Sizes& sizes,
                          Prog, Plan, Options, Debug);
Slice multiSlice, groupedMultiSlice;
Update multiUpdate, multiUpdateMax, groupedMultiUpdate, groupedMultiUpdateMax;
ScaledUpdate multiUpdateAdd, groupedMultiUpdateAdd;

enum class SortOrder { ASCENDING };
struct TopKParams {
  TopKParams(unsigned k, bool largest, SortOrder, bool stable = false)
      : k(k), largest(largest), stable(stable) {}
  unsigned k;
  bool largest, stable;
};
std::pair<Tensor, Tensor> topKWithPermutation(Graph&, Prog, T t, const TopKParams&, Debug = {});

}  // namespace popops

namespace poplin {
using namespace mock;

void addCodelets(Graph&);
struct PlanningCache {
  std::set<std::string> known;
};

Tensor matMulGrouped(Graph&, T a, T b, Prog, const Type& outType, Debug = {}, Options = {},
                     PlanningCache* = nullptr);
Tensor createMatMulGroupedInputLHS(Graph&, const Type& inType, const Type& outType, const Sizes& a,
                                   const Sizes& b, Debug, Options = {}, PlanningCache* = nullptr);
Tensor createMatMulGroupedInputRHS(Graph&, const Type& inType, const Type& outType, const Sizes& a,
                                   const Sizes& b, Debug, Options = {}, PlanningCache* = nullptr);

struct ConvParams {
  using PerAxis = std::vector<unsigned>;
  ConvParams(Type type, std::size_t batch, Sizes field, Sizes kernel, std::size_t inChannels,
             std::size_t outChannels, std::size_t groups);
  ConvParams(Type type, Type outType, std::size_t batch, Sizes field, Sizes kernel, std::size_t inChannels,
             std::size_t outChannels, std::size_t groups);
  ConvParams(const ConvParams&);
  ~ConvParams();
  bool operator<(const ConvParams&) const;
  Type type, outType = type;
  std::size_t batch, inChannels, outChannels, groups;
  Sizes field, kernel;
  struct {
    PerAxis truncationLower, truncationUpper, dilation, paddingLower, paddingUpper;
  } inputTransform;
  struct {
    PerAxis dilation;
  } kernelTransform;
  struct {
    PerAxis truncationLower, truncationUpper, stride, paddingLower, paddingUpper;
  } outputTransform;
};
using Conv = const ConvParams&;
ConvParams getGradientParams(Conv);
Tensor createInput(Graph&, Conv, Debug = {}, Options = {}, PlanningCache* = nullptr);
Tensor createWeights(Graph&, Conv, Debug = {}, Options = {}, PlanningCache* = nullptr);
Tensor convolution(Graph&, T in, T weights, Conv, bool transposeAndFlipWeights, Prog, Debug = {},
                   Options = {}, PlanningCache* = nullptr);
Tensor calculateWeightDeltas(Graph&, T outGrad, T in, Conv, Prog, Debug = {}, Options = {},
                             PlanningCache* = nullptr);

struct MatMulParams {
  Type inputType, outputType;
  Sizes aShape, bShape;
  bool operator<(const MatMulParams&) const;
};
using MatMulPlanParams = std::tuple<const poplar::Target*, const MatMulParams, const poplar::OptionFlags*>;
using ConvPlanParams = std::tuple<const poplar::Target*, const ConvParams, const poplar::OptionFlags*>;
void preplan(const std::set<ConvPlanParams>&, const std::set<MatMulPlanParams>&, PlanningCache&);

}  // namespace poplin

namespace popnn {
using namespace mock;

void addCodelets(Graph&);

enum class NonLinearityType { SOFTMAX_STABLE, GELU, SWISH };
Tensor nonLinearity(Graph&, NonLinearityType, Tensor t, Prog, Debug = {});
Tensor nonLinearityInputGradient(Graph&, NonLinearityType, Tensor act, Tensor outGradient, Prog, Debug = {});
Tensor logSoftmax(Graph&, Tensor t, Prog, Debug = {});

enum class PoolingType { MAX, AVG };
namespace pooling {
struct PoolParams {
  PoolParams(PoolingType kind, Sizes field, Sizes kernel, std::vector<unsigned> stride,
             std::vector<int> padLower, std::vector<int> padUpper, std::size_t channels, std::size_t batch,
             Type type);
  PoolingType kind;
  poplin::ConvParams window;
};
Tensor pool(Graph&, const PoolParams&, T in, Prog, Debug = {}, Options = {});
Tensor poolInputGradient(Graph&, const PoolParams&, T in, T pooled, T pooledGradient, bool useScaledGradient,
                         Prog, Debug = {}, Options = {});
}  // namespace pooling

namespace gn {
using Pair = std::pair<Tensor, Tensor>;
Pair groupNormStatistics(Graph&, T acts, float eps, Prog, unsigned groups, bool unbiased, bool stable = false,
                         const Type& partials = poplar::FLOAT, Debug = {}, Options = {});
Tensor groupNormWhiten(Graph&, T acts, T mean, T invStdDev, Prog, Debug = {}, Options = {});
Pair groupNormalise(Graph&, T acts, T gamma, T beta, T mean, T invStdDev, Prog, Debug = {}, Options = {});
Tensor groupNormGradients(Graph&, T whitened, T outGrad, T invStdDev, T gamma, Prog,
                          const Type& partials = poplar::FLOAT, Debug = {}, Options = {});
Pair groupNormParamGradients(Graph&, T whitened, T outGrad, Prog, const Type& partials = poplar::FLOAT,
                             Debug = {}, Options = {});
}  // namespace gn

}  // namespace popnn

namespace poprand {
using namespace mock;

void addCodelets(Graph&);
void setSeed(Graph&, T masterSeed, std::uint32_t seedModifier, Prog, Debug = {});
Tensor uniform(Graph&, const Tensor* seed, std::uint32_t seedModifier, T reference, const Type&, double least,
               double most, Prog, Debug = {});
Tensor normal(Graph&, const Tensor* seed, std::uint32_t seedModifier, T reference, const Type&, double mean,
              double deviation, Prog, Debug = {});
Tensor dropout(Graph&, const Tensor* seed, std::uint32_t seedModifier, T input, T reference, double keep,
               double scale, Prog, Debug = {});

}  // namespace poprand

namespace gcl {
using namespace mock;

enum class CollectiveOperator { ADD, MEAN, MUL, MIN, MAX, SQUARE_ADD, LOGICAL_AND, LOGICAL_OR };
enum class CommGroupType { CONSECUTIVE };
struct CommGroup {
  CommGroupType type;
  unsigned size, stride;
};
std::vector<unsigned> perIPUTiles(Graph&, unsigned offset, unsigned count, bool sorted, bool tilePairs);
Tensor allReduceCrossReplica(Graph&, T t, CollectiveOperator, Prog, const CommGroup&, Debug, Options);
Tensor reduceScatterCrossReplica(Graph&, T t, CollectiveOperator, Prog, const CommGroup&, Debug, Options);
Tensor allToAllCrossReplica(Graph&, T t, Prog, const CommGroup&, Debug, Options);
Tensor allGatherCrossReplica(Graph&, T t, Prog, const CommGroup&, Debug, Options);

}  // namespace gcl
