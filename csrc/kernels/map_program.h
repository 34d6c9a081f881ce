// A map as a list of loops over one tile, and the working memory that runs it.
#pragma once

#include <vector>

#include "kernels/map_check.h"

namespace popxl {

// How an operand lies within a tile.
enum class Access : uint8_t {
  Uniform,   // one element serves every tile
  PerRow,    // one element per row
  Dense,     // adjacent elements, row after row
  Rows,      // adjacent elements within each row
  Strided,   // copied to or from a register
  Repeated,  // likewise, but the same in every tile
};

// The part of a tile that an instruction covers. Flat is all of it, taken as one row.
enum class Span : uint8_t { One, PerRow, Rows, Flat };

struct MapInstruction {
  Loop loop;
  PlaceIndices indices;
  Span span;
  int32_t cost = 1;  // per element of the tile, as `cost_of` counts
};

// Scratch memory for one value of a tile.
struct MapRegister {
  int64_t offset;
  int64_t element_size;
  Span span;  // One, PerRow or Flat
};

// Places are numbered with the operands first, and then the registers.
struct MapProgram {
  size_t operands = 0;
  std::vector<MapRegister> registers;
  int64_t register_bytes = 0;
  std::vector<MapInstruction> prologue;  // what all tiles share
  std::vector<MapInstruction> body;
  bool fetches_ahead = false;  // a loop prefetches its own streams

  int64_t cost() const;  // of the body
};

// `access` has an entry per operand. No tile may hold more rows, or more elements, than `largest`.
MapProgram compile_map(const CheckedMap& map, const std::vector<Access>& access, Extent largest);

// An operand that is read or written in order, `tile_bytes` at a time.
struct Stream {
  int operand;
  int64_t tile_bytes;
};

// Spreads requests for the streams' coming tiles among the loops, so that memory works while they do.
void add_prefetches(MapProgram& program, const std::vector<Stream>& streams);

// Runs a program on this thread's scratch memory, so a thread has one frame at a time.
class MapFrame {
 public:
  explicit MapFrame(const MapProgram& program);

  // For the caller to point at each tile.
  Place* operands() { return places_; }

  void run_prologue(Extent largest) { run(program_.prologue, largest); }
  void run_body(Extent tile) { run(program_.body, tile); }

 private:
  void run(const std::vector<MapInstruction>& instructions, Extent tile) {
    if (tile.columns != columns_) lay_out_registers(tile.columns);
    const Extent spans[] = {{1, 1}, {tile.rows, 1}, tile, {1, tile.rows * tile.columns}};
    const Place* places = places_;
    for (const MapInstruction& instruction : instructions) {
      instruction.loop(places, instruction.indices, spans[static_cast<int>(instruction.span)]);
    }
  }

  void lay_out_registers(int64_t columns);

  const MapProgram& program_;
  char* registers_;
  Place* places_;
  int64_t columns_ = 0;
};

}  // namespace popxl
