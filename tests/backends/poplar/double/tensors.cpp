// Types, numbers, views and graphs.
#include "internal.h"

namespace poplar {
const Type BOOL{"bool", 'b', 1}, HALF{"half", 'f', 2}, FLOAT{"float", 'f', 4};
const Type SIGNED_CHAR{"signed char", 's', 1}, SHORT{"short", 's', 2}, INT{"int", 's', 4};
const Type UNSIGNED_CHAR{"unsigned char", 'u', 1}, UNSIGNED_SHORT{"unsigned short", 'u', 2};
const Type UNSIGNED_INT{"unsigned", 'u', 4};
const Type LONGLONG{"long long", 's', 8}, UNSIGNED_LONGLONG{"unsigned long long", 'u', 8};
}  // namespace poplar

namespace mock {

Bits wrapped(Bits bits, const Type& type) {
  return type.size == 8 ? bits : bits % (Bits(1) << 8 * type.size);
}

std::int64_t integer(Bits bits, const Type& type) {
  const unsigned spare = 64 - 8 * type.size;
  return type.kind == 's' ? std::int64_t(bits << spare) >> spare : bits;
}

static double seen(double number) {
  if (__builtin_isinf(number) && Computing::now) Computing::now->hasReadInfinity = true;
  return number;
}

double number(Bits bits, const Type& type) {
  if (type.kind != 'f') return type.kind == 's' ? double(integer(bits, type)) : double(bits);
  if (type.size == 4) {
    const std::uint32_t word = bits;
    float value;
    std::memcpy(&value, &word, 4);
    return seen(value);
  }
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
  if (exponent == 31) size = fraction ? NAN : seen(INFINITY);
  return bits >> 15 ? -size : size;
}

Bits encoded(long double number, const Type& type) {
  if (type.kind == 'b') return number != 0;
  if (type.kind != 'f') {
    const long double whole = std::trunc(number), range = std::ldexp(1.0L, 8 * type.size);
    const long double lowest = type.kind == 's' ? -range / 2 : 0;
    require(whole >= lowest && whole < lowest + range,
            "a number is converted to an integer that cannot hold it");
    return wrapped(whole < 0 ? Bits(std::int64_t(whole)) : Bits(whole), type);
  }
  if (type.size == 4) {
    const float value = number;
    std::uint32_t word;
    std::memcpy(&word, &value, 4);
    return word;
  }
  const Bits sign = std::signbit(number) ? 0x8000 : 0;
  const double size = std::fabs(number);
  if (std::isnan(size)) return sign | 0x7e00;
  if (size >= 65536) return sign | overflowedHalf(std::isinf(size));
  const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
  const Bits rounded = Bits(roundedSteps(std::ldexp(size, 10 - exponent))) + ((exponent + 14) << 10);
  return sign | (rounded < 0x7c00 ? rounded : overflowedHalf(false));
}

std::size_t product(const Sizes& shape) {
  std::size_t total = 1;
  for (std::size_t size : shape) total *= size;
  return total;
}

std::string text(const Sizes& shape) {
  std::string result;
  for (std::size_t size : shape) result += (result.empty() ? "" : ", ") + std::to_string(size);
  return "[" + result + "]";
}

const Elements& of(T t) {
  require(t.elements, "a tensor was never given a value");
  return *t.elements;
}

static Tensor kept(Elements e) {
  e.size = product(e.shape);
  require(e.size, "a tensor is empty");
  e.root->tensors.push_back(std::move(e));
  return {&e.root->tensors.back()};
}

using Strides = std::vector<std::ptrdiff_t>;

static Strides rowMajor(const Sizes& shape) {
  Strides strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

static Tensor viewOf(T t, Type type, const Sizes& shape, std::ptrdiff_t offset = 0, Strides strides = {}) {
  const Elements& e = of(t);
  const bool mayDropRepeats = e.repeats == Elements::kYes && product(shape) < e.size;
  return kept({e.root,
               type,
               shape,
               0,
               e.variables,
               {&e},
               offset,
               std::move(strides),
               mayDropRepeats ? Elements::kUnknown : e.repeats});
}

// The view with `count` positions of one axis, `step` apart.
static Tensor picked(T t, unsigned axis, std::size_t first, std::size_t count, int step) {
  Sizes shape = t.shape();
  Strides strides = rowMajor(shape);
  const std::ptrdiff_t offset = first * strides[axis];
  shape[axis] = count, strides[axis] *= step;
  const Tensor view = viewOf(t, t.elementType(), shape, offset, strides);
  if (!step && count > 1) of(view).repeats = Elements::kYes;
  return view;
}

const Cells& Elements::cells() const {
  if (!listed.empty()) return listed;
  if (parents.empty()) {
    listed.resize(size);
    unsigned cell = variables[0]->first;
    for (unsigned *next = listed.data(), *end = next + size; next < end;) *next++ = cell++;
  } else if (strides.empty()) {
    if (parents.size() == 1) return parents[0]->cells();
    for (const Elements* part : parents)
      listed.insert(listed.end(), part->cells().begin(), part->cells().end());
  } else {
    Cells positions = {unsigned(offset)};
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      const std::size_t count = shape[axis], stride = strides[axis];
      Cells finer(positions.size() * count);
      unsigned* next = finer.data();
      for (const unsigned *position = positions.data(), *end = position + positions.size(); position < end;
           ++position) {
        for (std::size_t i = 0; i < count; ++i) *next++ = *position + i * stride;
      }
      positions.swap(finer);
    }
    const unsigned* from = parents[0]->cells().data();
    for (unsigned *next = positions.data(), *end = next + size; next < end; ++next) *next = from[*next];
    listed.swap(positions);
  }
  return listed;
}

std::pair<const Variable*, std::size_t> locate(T t, std::size_t position) {
  const Elements* e = &of(t);
  while (e->parents.size()) {
    if (std::size_t axis = e->strides.size()) {
      const std::size_t* shape = e->shape.data();
      const std::ptrdiff_t* strides = e->strides.data();
      std::size_t rest = std::exchange(position, e->offset);
      for (; axis--; rest /= shape[axis]) position += rest % shape[axis] * strides[axis];
    }
    const Elements* const* part = e->parents.data();
    while (position >= (*part)->size) position -= (*part++)->size;
    e = *part;
  }
  return {e->variables[0], position};
}

// Whether a cell of `b` is among those of `a`, or with no `b`, whether one of `a` comes twice.
static bool shareCells(const Cells& a, const Cells* b) {
  const unsigned *first = a.data(), *end = first + a.size();
  unsigned low = *first, high = low;
  for (const unsigned* cell = first; cell < end; ++cell)
    *cell<low ? low = *cell : *cell> high ? high = *cell : 0;
  std::vector<char> marks(high - low + 1);
  char* seen = marks.data();
  for (const unsigned* cell = first; cell < end; ++cell) {
    if (seen[*cell - low] && !b) return true;
    seen[*cell - low] = true;
  }
  return b && std::any_of(b->begin(), b->end(),
                          [=](unsigned c) { return low <= c && c <= high && seen[c - low]; });
}

bool repeats(T t) {
  const Elements& e = of(t);
  if (e.repeats == Elements::kUnknown)
    e.repeats = shareCells(e.cells(), nullptr) ? Elements::kYes : Elements::kNo;
  return e.repeats == Elements::kYes;
}

bool isWhole(T t) {
  const Elements& e = of(t);
  return e.variables.size() == 1 && e.size == e.variables[0]->size && !repeats(t);
}

bool overlap(T a, T b) {
  const std::vector<Variable*>&first = of(a).variables, &second = of(b).variables;
  if (std::find_first_of(first.begin(), first.end(), second.begin(), second.end()) == first.end())
    return false;
  return shareCells(of(a).cells(), &of(b).cells());
}

static Sizes range(std::size_t begin, std::size_t end) {
  Sizes positions;
  while (begin < end) positions.push_back(begin++);
  return positions;
}

static Tensor allocate(Root* root, const Type& type, const Sizes& shape, Variable::Role role, Bits initial,
                       Debug debug) {
  root->variables.push_back({role, initial, debug.name, root->cells, product(shape), type.size});
  root->cells += product(shape);
  return kept({root, type, shape, 0, {&root->variables.back()}});
}

static const Channel* addChannel(GraphState& graph, Channel channel) {
  const char* limit = std::getenv("POPLAR_DOUBLE_STREAM_LIMIT");
  const std::size_t most = limit ? std::atoll(limit) : 128'000'000;
  require(channel.kind == Channel::kRemote || channel.size * channel.type.size <= most,
          "a stream is too large");
  require(channel.rows * channel.size * channel.type.size <= 1 << 30, "a remote buffer is too large");
  const auto [entry, isNew] = graph.root->channels.emplace(channel.handle, channel);
  require(isNew, "two streams or remote buffers have one handle");
  return &entry->second;
}

}  // namespace mock

namespace poplar {
using namespace mock;

Sizes Tensor::shape() const { return of(*this).shape; }
unsigned Tensor::rank() const { return of(*this).shape.size(); }
std::size_t Tensor::numElements() const { return of(*this).size; }
Type Tensor::elementType() const { return of(*this).type; }

std::size_t Tensor::dim(unsigned axis) const {
  require(axis < rank(), "a tensor has no such axis");
  return of(*this).shape[axis];
}

bool Tensor::isParallelWriteable() const {
  for (const Variable* variable : of(*this).variables) {
    if (variable->role != Variable::kVariable) return false;
  }
  return !repeats(*this);
}

Tensor Tensor::slice(std::size_t begin, std::size_t end, unsigned axis) const {
  require(begin <= end && end <= dim(axis), "a slice reaches outside its tensor");
  return end - begin == dim(axis) ? *this : picked(*this, axis, begin, end - begin, 1);
}

Tensor Tensor::reverse(unsigned axis) const { return picked(*this, axis, dim(axis) - 1, dim(axis), -1); }

Tensor Tensor::broadcast(unsigned times, unsigned axis) const {
  require(dim(axis) == 1, "only an axis of size 1 can be broadcast");
  return picked(*this, axis, 0, times, 0);
}

Tensor Tensor::dimShuffle(ArrayRef<unsigned> permutation) const {
  const std::vector<unsigned> order = permutation.list();
  require(order.size() == rank() && std::set(order.begin(), order.end()).size() == rank(),
          "that is no permutation");
  const Strides own = rowMajor(of(*this).shape);
  Sizes shape;
  Strides strides;
  for (unsigned axis : order) shape.push_back(dim(axis)), strides.push_back(own[axis]);
  return viewOf(*this, elementType(), shape, 0, strides);
}

Tensor Tensor::reshape(ArrayRef<std::size_t> shape) const {
  const Sizes sizes = shape.list();
  if (product(sizes) != numElements())
    fail(std::to_string(numElements()) + " elements cannot fill " + text(sizes));
  return viewOf(*this, elementType(), sizes);
}

Tensor Tensor::flatten() const { return rank() == 1 ? *this : reshape({numElements()}); }

Tensor Tensor::expand(ArrayRef<std::size_t> axes) const {
  require(axes.count == 1 && *axes.first <= rank(), "the double expands one axis, which must exist");
  Sizes sizes = shape();
  sizes.insert(sizes.begin() + *axes.first, 1);
  return reshape(sizes);
}

Tensor Tensor::squeeze(ArrayRef<std::size_t> axes) const {
  require(axes.count == 1 && dim(*axes.first) == 1, "the double squeezes one axis, which must have size 1");
  Sizes sizes = shape();
  sizes.erase(sizes.begin() + *axes.first);
  return reshape(sizes);
}

Tensor Tensor::reinterpret(const Type& type) const {
  require(type != QUARTER && type != QUARTER_METADATA, "nothing can be reinterpreted as QUARTER");
  require(type.size == elementType().size, "reinterpret needs a type of the same size");
  return viewOf(*this, type, shape());
}

Tensor concat(const std::vector<Tensor>& ts, unsigned axis) {
  Sizes shape = ts.at(0).shape();
  std::vector<unsigned> order;  // swaps the axis with the first
  while (order.size() < shape.size()) order.push_back(order.size());
  std::swap(order[0], order.at(axis));
  Elements joined = {of(ts[0]).root, ts[0].elementType()};
  std::set<Variable*> variables;
  std::size_t length = 0;
  bool mayRepeat = false;
  for (T t : ts) {
    length += shape[axis] = t.dim(axis);
    mayRepeat |= of(t).repeats != Elements::kNo;
    require(t.shape() == shape && t.elementType() == joined.type, "concat is given tensors that do not fit");
    joined.parents.push_back(&of(t.dimShuffle(order)));
    for (Variable* variable : of(t).variables) {
      if (variables.insert(variable).second)
        joined.variables.push_back(variable);
      else
        mayRepeat = true;
    }
  }
  shape[axis] = std::exchange(shape[0], length);
  shape[0] = length;
  joined.shape = shape, joined.repeats = mayRepeat ? Elements::kUnknown : Elements::kNo;
  return kept(joined).dimShuffle(order);
}

Graph::Graph(const Target& target, replication_factor replicas) {
  require(replicas.count && target.ipus % replicas.count == 0, "the replicas must divide the IPUs");
  const unsigned ipus = target.ipus / replicas.count;
  const Sizes tiles = range(0, ipus * target.getTilesPerIPU());
  state = new GraphState{
      new Root{ipus, replicas.count, target.getTilesPerIPU()}, true, {tiles.begin(), tiles.end()}};
  state->owns.assign(tiles.size(), true);
  state->root->target = state->target = target;
  state->target.tiles = tiles.size();
}

const Target& Graph::getTarget() const { return state->target; }

Graph::~Graph() {
  if (state && state->isTop && !state->root->isKept) delete state->root;
  delete state;
}

Graph Graph::createVirtualGraph(unsigned firstTile, unsigned endTile) {
  const Sizes tiles = range(firstTile, endTile);
  return createVirtualGraph(std::vector<unsigned>(tiles.begin(), tiles.end()));
}

Graph Graph::createVirtualGraph(const std::vector<unsigned>& tiles) {
  Graph graph(new GraphState{state->root, false, {}, std::vector<char>(state->owns.size())});
  require(!tiles.empty(), "a virtual graph needs tiles");
  for (unsigned tile : tiles) {
    require(tile < state->tiles.size(), "a virtual graph's tiles must be its parent's");
    graph.state->tiles.push_back(state->tiles[tile]);
    graph.state->owns[state->tiles[tile]] = true;
  }
  graph.state->target = state->target;
  graph.state->target.tiles = tiles.size();
  return graph;
}

Tensor Graph::addVariable(const Type& type, const Sizes& shape, Debug debug) {
  return allocate(state->root, type, shape, Variable::kVariable, 0, debug);
}

Tensor Graph::constant(const Type& type, const Sizes& shape, long double value, Debug debug) {
  return allocate(state->root, type, shape, Variable::kConstant, encoded(value, type), debug);
}

Tensor Graph::addReplicationIndexConstant() {
  return allocate(state->root, UNSIGNED_INT, {}, Variable::kReplicaIndex, 0, "replication index");
}

Function Graph::addFunction(const program::Program& body) { return {body.step}; }

DataStream Graph::addHostToDeviceFIFO(const std::string& handle, const Type& type, std::size_t size,
                                      ReplicatedStreamMode mode, Options options) {
  const int depth = std::stoi(option(options, "bufferingDepth", "1"));
  require(depth > 0, "bufferingDepth must be at least 1");
  const bool isBroadcast = mode == ReplicatedStreamMode::BROADCAST;
  return {addChannel(*state, {Channel::kToDevice, handle, type, size, 0, isBroadcast, unsigned(depth)})};
}

DataStream Graph::addDeviceToHostFIFO(const std::string& handle, const Type& type, std::size_t size) {
  return {addChannel(*state, {Channel::kToHost, handle, type, size})};
}

RemoteBuffer Graph::addRemoteBuffer(const std::string& handle, const Type& type, std::size_t size,
                                    std::size_t rows, bool, bool) {
  return {addChannel(*state, {Channel::kRemote, handle, type, size, rows})};
}

}  // namespace poplar
