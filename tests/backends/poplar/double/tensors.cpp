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

double number(Bits bits, const Type& type) {
  if (type.kind != 'f') return type.kind == 's' ? double(integer(bits, type)) : double(bits);
  if (type.size == 4) {
    const std::uint32_t word = bits;
    float value;
    std::memcpy(&value, &word, 4);
    return value;
  }
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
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
  if (std::isnan(size) || size >= 65520) return sign | (std::isnan(size) ? 0x7e00 : 0x7c00);
  const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
  return sign | (Bits(std::nearbyint(std::ldexp(size, 10 - exponent))) + ((exponent + 14) << 10));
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

Tensor tensor(Root* root, Type type, Sizes shape, Cells cells) {
  if (product(shape) != cells.size())
    fail(std::to_string(cells.size()) + " elements cannot fill " + text(shape));
  require(!cells.empty(), "a tensor is empty");
  root->tensors.push_back({root, type, std::move(shape), std::move(cells)});
  return {&root->tensors.back()};
}

bool overlap(T a, T b) {
  Root& root = *of(a).root;
  Cell* cells = root.cells.data();
  const unsigned mark = ++root.marks;
  for (unsigned cell : of(a).cells) cells[cell].mark = mark;
  for (unsigned cell : of(b).cells) {
    if (cells[cell].mark == mark) return true;
  }
  return false;
}

// The view with the given positions of one axis.
static Tensor picked(T t, unsigned axis, const Sizes& positions) {
  const Elements& e = of(t);
  const std::size_t inner = product(Sizes(e.shape.begin() + axis + 1, e.shape.end()));
  Sizes shape = e.shape;
  shape[axis] = positions.size();
  Cells cells(product(shape));
  unsigned* next = cells.data();
  for (std::size_t start = 0; start < e.cells.size(); start += inner * e.shape[axis]) {
    for (std::size_t position : positions) {
      std::memcpy(next, e.cells.data() + start + position * inner, inner * sizeof *next);
      next += inner;
    }
  }
  return tensor(e.root, e.type, shape, std::move(cells));
}

static Sizes range(std::size_t begin, std::size_t end) {
  Sizes positions;
  while (begin < end) positions.push_back(begin++);
  return positions;
}

static Tensor allocate(Root* root, const Type& type, const Sizes& shape, Cell cell, Debug debug) {
  static thread_local std::set<std::string> names;
  cell.name = names.insert(debug.name).first->c_str();
  Cells cells(product(shape));
  unsigned next = root->cells.size();
  for (unsigned& number : cells) number = next++;
  root->cells.resize(next, cell);
  return tensor(root, type, shape, std::move(cells));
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
std::size_t Tensor::numElements() const { return of(*this).cells.size(); }
Type Tensor::elementType() const { return of(*this).type; }

std::size_t Tensor::dim(unsigned axis) const {
  require(axis < rank(), "a tensor has no such axis");
  return of(*this).shape[axis];
}

bool Tensor::isParallelWriteable() const {
  Root& root = *of(*this).root;
  Cell* cells = root.cells.data();
  const unsigned mark = ++root.marks;
  for (unsigned number : of(*this).cells) {
    if (cells[number].role != Cell::kVariable || cells[number].mark == mark) return false;
    cells[number].mark = mark;
  }
  return true;
}

Tensor Tensor::slice(std::size_t begin, std::size_t end, unsigned axis) const {
  require(begin <= end && end <= dim(axis), "a slice reaches outside its tensor");
  return end - begin == dim(axis) ? *this : picked(*this, axis, range(begin, end));
}

Tensor Tensor::reverse(unsigned axis) const {
  const Sizes positions = range(0, dim(axis));
  return picked(*this, axis, Sizes(positions.rbegin(), positions.rend()));
}

Tensor Tensor::broadcast(unsigned times, unsigned axis) const {
  require(dim(axis) == 1, "only an axis of size 1 can be broadcast");
  return picked(*this, axis, Sizes(times, 0));
}

Tensor Tensor::dimShuffle(ArrayRef<unsigned> permutation) const {
  const Elements& e = of(*this);
  const std::vector<unsigned> order = permutation.list();
  require(order.size() == rank() && std::set(order.begin(), order.end()).size() == rank(),
          "that is no permutation");
  Sizes shape;
  Cells positions = {0};
  for (unsigned axis : order) {
    shape.push_back(dim(axis));
    const std::size_t size = dim(axis), stride = product(Sizes(e.shape.begin() + axis + 1, e.shape.end()));
    Cells finer(positions.size() * size);
    unsigned* next = finer.data();
    for (unsigned position : positions) {
      for (std::size_t i = 0; i < size; ++i) *next++ = position + i * stride;
    }
    positions.swap(finer);
  }
  for (unsigned& position : positions) position = e.cells[position];
  return tensor(e.root, e.type, shape, std::move(positions));
}

Tensor Tensor::reshape(ArrayRef<std::size_t> shape) const {
  return tensor(of(*this).root, elementType(), shape.list(), of(*this).cells);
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
  require(type.size == elementType().size, "reinterpret needs a type of the same size");
  return tensor(of(*this).root, type, shape(), of(*this).cells);
}

Tensor concat(const std::vector<Tensor>& ts, unsigned axis) {
  const Elements& first = of(ts.at(0));
  Sizes shape = first.shape;
  std::size_t length = 0;
  for (T t : ts) {
    length += shape.at(axis) = t.dim(axis);
    require(t.shape() == shape && t.elementType() == first.type, "concat is given tensors that do not fit");
  }
  shape[axis] = length;
  const std::size_t outer = product(Sizes(shape.begin(), shape.begin() + axis));
  Cells cells;
  for (std::size_t i = 0; i < outer; ++i) {
    for (T t : ts) {
      const std::size_t run = t.numElements() / outer;
      cells.insert(cells.end(), of(t).cells.begin() + i * run, of(t).cells.begin() + (i + 1) * run);
    }
  }
  return tensor(first.root, first.type, shape, std::move(cells));
}

unsigned Target::getTilesPerIPU() const { return kTilesPerIpu; }

Graph::Graph(const Target& target, replication_factor replicas) {
  require(replicas.count && target.ipus % replicas.count == 0, "the replicas must divide the IPUs");
  const unsigned ipus = target.ipus / replicas.count;
  const Sizes tiles = range(0, ipus * kTilesPerIpu);
  state = new GraphState{new Root{ipus, replicas.count}, true, {tiles.begin(), tiles.end()}};
  state->owns.assign(tiles.size(), true);
}

Graph::~Graph() {
  if (state && state->isTop) delete state->root;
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
  return graph;
}

Tensor Graph::addVariable(const Type& type, const Sizes& shape, Debug debug) {
  return allocate(state->root, type, shape, {kUnmapped, Cell::kVariable}, debug);
}

Tensor Graph::addVariable(const Type& type, const Sizes& shape, VariableMappingMethod, Debug debug) {
  const Tensor t = addVariable(type, shape, debug);
  Cell* cells = &state->root->cells[of(t).cells[0]];
  const unsigned* tiles = state->tiles.data();
  for (std::size_t i = 0, n = t.numElements(), count = state->tiles.size(); i < n; ++i) {
    cells[i].tile = tiles[i * count / n];
  }
  return t;
}

Tensor Graph::constant(const Type& type, const Sizes& shape, long double value, Debug debug) {
  return allocate(state->root, type, shape, {kUnmapped, Cell::kConstant, 0, encoded(value, type)}, debug);
}

Tensor Graph::addReplicationIndexConstant() {
  return allocate(state->root, UNSIGNED_INT, {}, {kUnmapped, Cell::kReplicaIndex}, "replication index");
}

Tensor Graph::clone(T t, Debug debug) {
  Op(*this, nullptr, "clone", debug).reads(t);
  require(t.isParallelWriteable(), "a clone of a constant or of a broadcast view could not be written");
  const Tensor copy = addVariable(t.elementType(), t.shape(), debug);
  Cell *cells = state->root->cells.data(), *next = cells + of(copy).cells[0];
  for (unsigned cell : of(t).cells) next++->tile = cells[cell].tile;
  return copy;
}

void Graph::setTileMapping(T t, unsigned tile) {
  require(tile < state->tiles.size(), "the graph has no such tile");
  for (unsigned cell : of(t).cells) state->root->cells[cell].tile = state->tiles[tile];
}

Function Graph::addFunction(const program::Program& body) { return {body.step}; }

DataStream Graph::addHostToDeviceFIFO(const std::string& handle, const Type& type, std::size_t size,
                                      ReplicatedStreamMode) {
  return {addChannel(*state, {Channel::kToDevice, handle, type, size})};
}

DataStream Graph::addDeviceToHostFIFO(const std::string& handle, const Type& type, std::size_t size) {
  return {addChannel(*state, {Channel::kToHost, handle, type, size})};
}

RemoteBuffer Graph::addRemoteBuffer(const std::string& handle, const Type& type, std::size_t size,
                                    std::size_t rows, bool, bool) {
  return {addChannel(*state, {Channel::kRemote, handle, type, size, rows})};
}

}  // namespace poplar
