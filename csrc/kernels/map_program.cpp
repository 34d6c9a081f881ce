#include "kernels/map_program.h"

#include <algorithm>
#include <map>

#include "kernels/map_fuse.h"
#include "kernels/strided.h"
#include "runtime/scratch.h"

namespace popxl {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr int32_t kPrefetchBytes = 512, kPrefetchDistance = 4096;
constexpr int kUnused = -1;

// A formula that has no loop in the active instruction set has a scalar one in the baseline.
Loop find_loop(const LoopKey& key, const StepDefinition* definition = nullptr) {
  if (definition && definition->find_loop) {
    const Loop loop = step_table().rows[definition - step_definitions().data()].find_loop(key);
    return loop ? loop : definition->find_loop(key);
  }
  if (const Loop loop = find_fused_loop(key)) return loop;
  if (const Loop loop = find_move_loop(key)) return loop;
  return key.scalars == 0 ? find_wide_loop(key) : nullptr;
}

// The indices give a place and, instead of arguments, a distance from its address. A prefetch is only a
// hint, so it may pass the operand's end. Fetching to the second level keeps more requests in flight.
void prefetch(const Place* places, const PlaceIndices& indices, Extent) {
  constexpr int kSecondLevel = 2;
  const int64_t address = places[indices.target].address + indices.args[0];
  for (int64_t byte = 0; byte < kPrefetchBytes; byte += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + byte), 0, kSecondLevel);
  }
}

bool is_scalar(Span span) { return span == Span::One || span == Span::PerRow; }

// Assigns each value a place, and lists the loops that fill them.
class Compiler {
 public:
  Compiler(const CheckedMap& map, const std::vector<Access>& access, Extent largest)
      : map_(map), access_(access), largest_(largest), values_(map.values()), written_(map.results.size()) {
    program_.operands = map.operands.size();
    for (int step = 0; step < steps(); ++step) {
      for (int arg : map.steps[step].args) values_[arg].last_use = step;
    }
    for (int result : map.results) values_[result].last_use = steps();
  }

  MapProgram compile() {
    for (int input = 0; input < map_.inputs; ++input) {
      if (values_[input].last_use != kUnused) values_[input].location = read_input(input);
    }
    for (int step = 0; step < steps(); ++step) values_[map_.inputs + step].location = compute(step);
    for (size_t output = 0; output < written_.size(); ++output) {
      if (!written_[output]) write_output(static_cast<int>(output));
    }
    return std::move(program_);
  }

 private:
  struct Location {
    int place = 0;
    Span span = Span::One;
    bool reusable = false;  // a register that each tile fills anew
  };

  struct Value {
    Location location;
    int last_use = kUnused;  // a step, or the number of steps for a result
  };

  int steps() const { return static_cast<int>(map_.steps.size()); }

  Location read_input(int input) {
    const Operand& operand = map_.operands[input];
    const Access access = access_[input];
    const Span span = access == Access::Uniform  ? Span::One
                      : access == Access::PerRow ? Span::PerRow
                      : access == Access::Dense  ? Span::Flat
                                                 : Span::Rows;
    const bool is_index = operand.slot == kIndexSlot;
    const bool is_result = values_[input].last_use == steps();
    const bool copied = is_index || access == Access::Strided || access == Access::Repeated ||
                        (is_result && is_overwritten(input));
    if (!copied) return {input, span};

    const bool shared = access == Access::Uniform || access == Access::Repeated;
    const Location location = shared ? new_register(operand.dtype, span) : take_register(operand.dtype, span);
    const Loop loop = find_loop({is_index ? MapOp::Index : MapOp::Copy, operand.dtype, operand.dtype});
    (shared ? program_.prologue : program_.body).push_back({loop, {location.place, {input}}, span});
    return location;
  }

  Location compute(int index) {
    const CheckedStep& step = map_.steps[index];
    if (step.op == MapOp::ExtraResult) return add_extra_result(index);
    std::vector<Location> args;
    for (int arg : step.args) args.push_back(values_[arg].location);
    const Loop loop = choose_loop(step, args);
    for (size_t i = 0; i < args.size(); ++i) {
      Value& value = values_[step.args[i]];
      if (args[i].place != value.location.place) release(args[i]);
      if (value.last_use == index) release(value.location);
    }

    Span span = widest_span(args);
    const Location location = choose_location(index, span);
    if (location.span == Span::Rows) span = Span::Rows;
    MapInstruction instruction{loop, {location.place, {}}, span, is_scalar(span) ? 0 : cost_of(step)};
    for (size_t i = 0; i < args.size(); ++i) instruction.indices.args[i] = args[i].place;
    (span == Span::One ? program_.prologue : program_.body).push_back(instruction);
    return location;
  }

  // The step that makes it is the body's last instruction.
  Location add_extra_result(int index) {
    const int ordinal = map_.inputs + index - map_.steps[index].args[0] - 1;
    const Location location = choose_location(index, Span::Flat);
    program_.fetches_ahead = true;
    MapInstruction& producer = program_.body.back();
    producer.indices.args[kAdamArgs + ordinal] = location.place;
    if (location.span == Span::Rows) producer.span = Span::Rows;
    return location;
  }

  static Span widest_span(const std::vector<Location>& args) {
    const auto has = [&](Span span) { return std::ranges::count(args, span, &Location::span) > 0; };
    if (has(Span::Rows)) return Span::Rows;
    if (has(Span::Flat)) return has(Span::PerRow) ? Span::Rows : Span::Flat;
    return has(Span::PerRow) ? Span::PerRow : Span::One;
  }

  // Where no loop takes these scalars, they are first spread over a register.
  Loop choose_loop(const CheckedStep& step, std::vector<Location>& args) {
    const LoopKey plain{step.op, step.dtype, step.result};
    if (is_scalar(widest_span(args))) return find_loop(plain, step.definition);
    LoopKey key = plain;
    for (size_t i = 0; i < args.size(); ++i) key.scalars |= is_scalar(args[i].span) << i;
    if (const Loop loop = find_loop(key, step.definition)) return loop;
    for (size_t i = 0; i < args.size(); ++i) {
      const bool is_condition = step.op == MapOp::Where && i == 0;
      if (is_scalar(args[i].span)) args[i] = spread(args[i], is_condition ? DType::Bool : step.dtype);
    }
    return find_loop(plain, step.definition);
  }

  Location spread(Location scalar, DType dtype) {
    const Loop copy = find_loop({MapOp::Copy, dtype, dtype});
    const bool shared = scalar.span == Span::One;
    const Location location = shared ? new_register(dtype, Span::Flat) : take_register(dtype, Span::Flat);
    (shared ? program_.prologue : program_.body)
        .push_back({copy, {location.place, {scalar.place}}, shared ? Span::Flat : Span::Rows});
    return location;
  }

  // A step writes straight to an output if it can.
  Location choose_location(int step, Span span) {
    const DType dtype = map_.steps[step].result;
    if (span == Span::One) return new_register(dtype, span);
    if (span == Span::PerRow) return take_register(dtype, span);
    for (size_t output = 0; output < written_.size(); ++output) {
      const int place = map_.inputs + static_cast<int>(output);
      const bool adjacent = access_[place] == Access::Dense || access_[place] == Access::Rows;
      if (map_.results[output] != map_.inputs + step || !adjacent || is_read_after(place, step)) continue;
      written_[output] = true;
      return {place, access_[place] == Access::Dense ? Span::Flat : Span::Rows};
    }
    return take_register(dtype, Span::Flat);
  }

  void write_output(int output) {
    const int place = map_.inputs + output;
    const Location source = values_[map_.results[output]].location;
    const DType dtype = map_.operands[place].dtype;
    const bool flat =
        access_[place] == Access::Dense && (source.span == Span::Flat || source.span == Span::One);
    program_.body.push_back(
        {find_loop({MapOp::Copy, dtype, dtype}), {place, {source.place}}, flat ? Span::Flat : Span::Rows});
  }

  bool is_overwritten(int input) const {
    for (int place = map_.inputs; place < static_cast<int>(map_.operands.size()); ++place) {
      if (share_memory(map_.operands[input], map_.operands[place])) return true;
    }
    return false;
  }

  bool is_read_after(int place, int step) const {
    for (int input = 0; input < map_.inputs; ++input) {
      const Value& value = values_[input];
      if (value.location.place == input && value.last_use > step &&
          share_memory(map_.operands[input], map_.operands[place])) {
        return true;
      }
    }
    return false;
  }

  Location new_register(DType dtype, Span span) {
    if (span == Span::Rows) span = Span::Flat;
    const int64_t elements =
        (span == Span::One ? 1 : largest_.rows) * (span == Span::Flat ? largest_.columns : 1);
    program_.registers.push_back({program_.register_bytes, size_of(dtype), span});
    program_.register_bytes += round_up(elements * size_of(dtype), kCacheLine);
    return {static_cast<int>(program_.operands + program_.registers.size()) - 1, span};
  }

  Location take_register(DType dtype, Span span) {
    if (span == Span::Rows) span = Span::Flat;
    std::vector<int>& spare = spare_[{size_of(dtype), span}];
    if (spare.empty()) return {new_register(dtype, span).place, span, true};
    const int place = spare.back();
    spare.pop_back();
    return {place, span, true};
  }

  void release(Location& location) {
    if (!std::exchange(location.reusable, false)) return;
    const MapRegister& freed = program_.registers[location.place - program_.operands];
    spare_[{freed.element_size, freed.span}].push_back(location.place);
  }

  const CheckedMap& map_;
  const std::vector<Access>& access_;
  Extent largest_;
  std::vector<Value> values_;
  std::vector<bool> written_;                                   // by output
  std::map<std::pair<int64_t, Span>, std::vector<int>> spare_;  // places, by element size and span
  MapProgram program_;
};

}  // namespace

MapProgram compile_map(const CheckedMap& map, const std::vector<Access>& access, Extent largest) {
  return Compiler(fuse_steps(map, access), access, largest).compile();
}

void add_prefetches(MapProgram& program, const std::vector<Stream>& streams) {
  if (program.fetches_ahead) return;
  std::vector<PlaceIndices> requests;
  for (const Stream& stream : streams) {
    for (int32_t byte = 0; byte < stream.tile_bytes; byte += kPrefetchBytes) {
      requests.push_back({stream.operand, {kPrefetchDistance + byte}});
    }
  }
  // Each loop is followed by a share of the requests in proportion to its cost, for a steady flow.
  const int64_t total = program.cost();
  int64_t spent = 0, next = 0;
  for (const MapInstruction& loop : std::exchange(program.body, {})) {
    program.body.push_back(loop);
    for (spent += loop.cost; next * total < spent * std::ssize(requests); ++next) {
      program.body.push_back({prefetch, requests[next], Span::One, 0});
    }
  }
}

int64_t MapProgram::cost() const {
  int64_t total = 0;
  for (const MapInstruction& instruction : body) total += instruction.cost;
  return total;
}

MapFrame::MapFrame(const MapProgram& program) : program_(program) {
  thread_local Scratch scratch;
  const size_t places = program.operands + program.registers.size();
  registers_ = scratch.reserve<char>(program.register_bytes + places * sizeof(Place));
  places_ = reinterpret_cast<Place*>(registers_ + program.register_bytes);
}

void MapFrame::lay_out_registers(int64_t columns) {
  columns_ = columns;
  Place* place = places_ + program_.operands;
  for (const auto& [offset, size, span] : program_.registers) {
    const int64_t row_length = span == Span::Flat ? columns : span == Span::PerRow;
    *place++ = {reinterpret_cast<int64_t>(registers_ + offset), row_length * size,
                span == Span::Flat ? size : 0};
  }
}

}  // namespace popxl
