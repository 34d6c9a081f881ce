#include "kernels/map.h"

#include "kernels/map_tiling.h"
#include "runtime/cancellation.h"
#include "runtime/require.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

// In float32 additions. The smallest task takes a few microseconds, which repays waking a second thread.
constexpr int64_t kMinTaskWork = 1 << 16, kMaxTaskWork = 1 << 21;
constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kMaxPackedColumns = 15;

int64_t address_of(const Operand& operand, Slots slots) {
  return operand.slot == kIndexSlot ? operand.offset : reinterpret_cast<int64_t>(operand.data(slots));
}

int64_t tiles_per_task(const Tiling& tiling, const MapProgram& program) {
  const int64_t tile_work = tiling.tile.rows * tiling.tile.columns * (program.cost() + 1);
  const int64_t share = ceil_div(tiling.tiles, kTasksPerThread * thread_count());
  const int64_t tiles =
      std::clamp(share, ceil_div(kMinTaskWork, tile_work), ceil_div(kMaxTaskWork, tile_work));
  return ceil_div(tiling.tiles, std::max<int64_t>(tiling.tiles / tiles, 1));  // evened out
}

class MapKernel final : public Kernel {
 public:
  explicit MapKernel(const CheckedMap& map)
      : operands_(map.operands),
        tiling_(tile_map(map)),
        program_(compile_map(map, tiling_.access, tiling_.tile)),
        independent_(std::all_of(operands_.begin() + map.inputs, operands_.end(), has_distinct_elements)) {
    add_prefetches(program_, streams_of(map, tiling_, program_.body.size()));
    tiles_per_task_ = tiles_per_task(tiling_, program_);
    tasks_ = ceil_div(tiling_.tiles, tiles_per_task_);
  }

  void run(Slots slots) const override {
    if (tiling_.tiles == 1) return start(slots).run_body(tiling_.tile);
    if (!independent_) return run_in_order(slots);
    parallel_for(tasks_, [&](int64_t task) {
      MapFrame frame = start(slots);
      run_task(frame, task);
    });
  }

 private:
  // A frame that is ready for the first tile.
  MapFrame start(Slots slots) const {
    MapFrame frame(program_);
    point_at_first_tile(frame, slots);
    frame.run_prologue(tiling_.tile);
    return frame;
  }

  void point_at_first_tile(MapFrame& frame, Slots slots) const {
    for (size_t i = 0; i < program_.operands; ++i) {
      frame.operands()[i] = {address_of(operands_[i], slots), tiling_.rows.strides[i],
                             tiling_.columns.strides[i]};
    }
  }

  // The prologue runs only once, because the tiles may overwrite what it reads.
  void run_in_order(Slots slots) const {
    MapFrame frame = start(slots);
    for (int64_t task = 0; task < tasks_; ++task) {
      poll_cancellation();
      point_at_first_tile(frame, slots);
      run_task(frame, task);
    }
  }

  // `frame` points at the first tile of the whole map.
  void run_task(MapFrame& frame, int64_t task) const {
    const int64_t begin = task * tiles_per_task_, end = std::min(begin + tiles_per_task_, tiling_.tiles);
    const Axes& grid = tiling_.grid;
    const auto move = [places = frame.operands(), count = program_.operands](const Axis& axis,
                                                                             int64_t steps) {
      for (size_t i = 0; i < count; ++i) places[i].address += steps * axis.strides[i];
    };
    int64_t index[kMaxRank];
    for (int64_t axis = std::ssize(grid) - 1, rest = begin; axis >= 0; rest /= grid[axis--].extent) {
      index[axis] = rest % grid[axis].extent;
      move(grid[axis], index[axis]);
    }
    for (int64_t tile = begin;;) {
      frame.run_body(extent_at(index[tiling_.grid_row_axis], index[grid.size() - 1]));
      if (++tile == end) return;
      size_t axis = grid.size() - 1;
      for (; index[axis] + 1 == grid[axis].extent; --axis) {
        if (index[axis] > 0) move(grid[axis], -std::exchange(index[axis], 0));
      }
      ++index[axis];
      move(grid[axis], 1);
    }
  }

  Extent extent_at(int64_t tile_row, int64_t tile_column) const {
    const auto [rows, columns] = tiling_.tile;
    return {std::min(rows, tiling_.rows.extent - tile_row * rows),
            std::min(columns, tiling_.columns.extent - tile_column * columns)};
  }

  std::vector<Operand> operands_;
  Tiling tiling_;
  MapProgram program_;
  bool independent_;  // whether tiles write to different elements
  int64_t tasks_;
  int64_t tiles_per_task_;
};

std::unique_ptr<Kernel> make_map(const KernelSpec& spec) {
  require(spec.map && spec.reads.empty() && spec.writes.empty(), "expected a program and no other operands");
  const CheckedMap map = check_map(*spec.map);
  if (map.operands[0].elements() == 0) return std::make_unique<EmptyKernel>();
  return std::make_unique<MapKernel>(map);
}

const KernelRegistration registration("map", make_map);

// Turns the placeholder into a float32 operand, in a slot of its own, and a first step that rounds it.
MapSpec reading_block(MapSpec spec, bool gives_block) {
  constexpr int kBlockSlot = kIndexSlot - 1;
  require(!spec.inputs.empty() && spec.inputs[0].slot == kIndexSlot && spec.inputs[0].rank() >= 2,
          "an epilogue's first input must be a placeholder of rank 2 or more");
  Operand& block = spec.inputs[0];
  require_vector_float(block.dtype);
  const int inputs = static_cast<int>(spec.inputs.size());
  const int values = inputs + static_cast<int>(spec.steps.size());
  const auto renumber = [&](int& value) {
    value = value == 0 ? inputs : value + (value >= inputs && value <= values);
  };
  for (MapStep& step : spec.steps) std::ranges::for_each(step.args, renumber);
  std::ranges::for_each(spec.results, renumber);
  spec.steps.insert(spec.steps.begin(), {"cast", block.dtype, {0}});
  block = {kBlockSlot, 0, DType::Float32, block.shape, Dims(block.rank(), 1)};
  if (gives_block) {
    spec.steps.push_back({"cast", DType::Float32, {std::exchange(spec.results[0], values + 1)}});
    spec.outputs.push_back(block);
  }
  return spec;
}

}  // namespace

BlockMap::BlockMap(const MapSpec& spec, bool gives_block) : gives_block_(gives_block) {
  const CheckedMap map = check_map(reading_block(spec, gives_block));
  operands_ = map.operands;
  batch_axes_ = byte_axes(map);
  columns_ = take_last_axis(batch_axes_, operands_.size());
  rows_ = take_last_axis(batch_axes_, operands_.size());

  std::vector<Access> access;
  for (int i = 0; i < std::ssize(operands_); ++i) {
    access.push_back(row_access(operands_[i], columns_.strides[i], i < map.inputs));
    if (access[i] == Access::PerRow && rows_.strides[i] == 0) access[i] = Access::Uniform;
  }
  by_rows_ = compile_map(map, access, {kTileElements, 1});
  while (packed_columns_ < kMaxPackedColumns && should_pack(map, access, packed_columns_ + 1))
    ++packed_columns_;
  std::ranges::replace_if(access, [](Access each) { return each != Access::Uniform; }, Access::Strided);
  packed_ = compile_map(map, access, {kTileElements, 1});
}

void BlockMap::run(Slots slots, int64_t row, int64_t rows, int64_t column, int64_t columns, FloatRows block,
                   FloatRows result) const {
  if (columns <= 0) return;
  for (int64_t done = 0, count; done < rows; done += count) {
    const int64_t batch = (row + done) / rows_.extent, first = (row + done) % rows_.extent;
    count = std::min(rows - done, rows_.extent - first);
    run_in_batch(slots, batch, first, count, column, columns,
                 {block.data + done * block.stride, block.stride},
                 {result.data + done * result.stride, result.stride});
  }
}

void BlockMap::run_in_batch(Slots slots, int64_t batch, int64_t row, int64_t rows, int64_t column,
                            int64_t columns, FloatRows block, FloatRows result) const {
  MapFrame frame(columns <= packed_columns_ ? packed_ : by_rows_);
  Place* places = frame.operands();
  const size_t count = operands_.size();
  const auto move = [&](int64_t down, int64_t across) {
    for (size_t i = 0; i < count; ++i) {
      places[i].address += down * places[i].row_stride + across * places[i].column_stride;
    }
  };
  const auto place_of = [](FloatRows values) {
    return Place{reinterpret_cast<int64_t>(values.data), values.stride * int64_t{sizeof(float)},
                 sizeof(float)};
  };
  places[0] = place_of(block);
  if (gives_block_) places[count - 1] = place_of(result);
  for (size_t i = 1; i < count - gives_block_; ++i) {
    const int64_t offset =
        offset_at(batch_axes_, i, batch) + row * rows_.strides[i] + column * columns_.strides[i];
    places[i] = {address_of(operands_[i], slots) + offset, rows_.strides[i], columns_.strides[i]};
  }

  const int64_t tile_columns = std::min(columns, kTileElements);
  const int64_t tile_rows = std::min(rows, kTileElements / tile_columns);
  frame.run_prologue({tile_rows, tile_columns});
  for (int64_t top = 0; top < rows; top += tile_rows) {
    for (int64_t left = 0;; left += tile_columns) {
      frame.run_body({std::min(tile_rows, rows - top), std::min(tile_columns, columns - left)});
      if (left + tile_columns >= columns) {
        move(tile_rows, -left);
        break;
      }
      move(0, tile_columns);
    }
  }
}

}  // namespace popxl
