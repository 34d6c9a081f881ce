#include "kernels/image_writer.h"

#include "kernels/arity.h"
#include "kernels/matmul.h"
#include "runtime/require.h"

namespace popxl {

std::vector<Operand*> operands_of(MapSpec& map) {
  std::vector<Operand*> operands;
  for (Operand& operand : map.inputs) operands.push_back(&operand);
  for (Operand& operand : map.outputs) operands.push_back(&operand);
  return operands;
}

MapSpec with_merged_pixels(MapSpec map) {
  const std::vector<Operand*> operands = operands_of(map);
  std::ranges::fill(map.inputs[0].strides, 0);
  Axes axes = axes_of({operands.begin(), operands.end()});
  const Axis channels = take_last_axis(axes, operands.size());
  axes = merge_axes(axes);
  axes.push_back(take_last_axis(axes, operands.size()));  // one stays, even if there is a single pixel
  axes.push_back(channels);
  for (size_t i = 0; i < operands.size(); ++i) {
    operands[i]->shape.clear();
    operands[i]->strides.clear();
    for (const Axis& axis : axes) {
      operands[i]->shape.push_back(axis.extent);
      operands[i]->strides.push_back(axis.strides[i]);
    }
  }
  return map;
}

MapSpec result_map(const KernelSpec& spec) {
  const Operand& result = result_of(spec);
  if (!spec.map) return {{{kIndexSlot, 0, result.dtype, result.shape, result.strides}}, {}, {0}, {result}};
  MapSpec map = *spec.map;
  for (const Operand* operand : operands_of(map)) {
    require(operand->shape == result.shape, "an epilogue's operands must have one shape");
  }
  return map;
}

MapSpec subsampled(MapSpec map, const Triple& first, const Triple& step) {
  for (Operand* operand : operands_of(map)) {
    const int64_t unit = operand->slot == kIndexSlot ? 1 : size_of(operand->dtype);
    for (int axis = operand->rank() - 2, spatial = 2; axis > 0; --axis, --spatial) {
      operand->offset += first[spatial] * operand->strides[axis] * unit;
      operand->shape[axis] = ceil_div(operand->shape[axis] - first[spatial], step[spatial]);
      operand->strides[axis] *= operand->shape[axis] > 1 ? step[spatial] : 0;
    }
  }
  return map;
}

ImageWriter::ImageWriter(MapSpec map)
    : map_(with_merged_pixels(std::move(map))), block_map_(map_), rows_(rows_of(map_.inputs[0])) {
  for (const Operand* operand : operands_of(map_)) {
    if (operand->slot != kIndexSlot && is_in(operand->dtype, kVectorFloat) && operand->strides.back() == 1 &&
        operand->strides.end()[-2] != 0 && std::ranges::none_of(streamed_, [&](const Operand& other) {
          return other.slot == operand->slot && other.offset == operand->offset;
        })) {
      streamed_.push_back(*operand);
    }
  }
}

void ImageWriter::write(Slots slots, const ImageRegion& region, FloatRows values) const {
  block_map_.run(slots, region.pixel, region.pixels, region.channel, region.channels, values);
}

std::optional<FloatRows> ImageWriter::in_place(Slots slots, const ImageRegion& region) const {
  const Operand& y = map_.outputs[0];
  const bool only_stores = map_.steps.empty() && map_.outputs.size() == 1 && map_.results[0] == 0;
  if (!only_stores || y.dtype != DType::Float32 || y.rank() != 2 || y.strides[1] != 1) return std::nullopt;
  return FloatRows{reinterpret_cast<float*>(y.data(slots)) + region.pixel * y.strides[0] + region.channel,
                   y.strides[0]};
}

void ImageWriter::list_prefetches(Slots slots, const ImageRegion& region, Prefetches& prefetches) const {
  if (region.pixels < 1) return;
  const int64_t batch = region.pixel / rows_, row = region.pixel % rows_;
  for (const Operand& operand : streamed_) {
    const Matrix matrix{batch_data(operand, slots, batch), operand.strides.end()[-2], 1, operand.dtype};
    add_prefetch(prefetches, from(matrix, row, region.channel), std::min(region.pixels, rows_ - row),
                 region.channels);
  }
}

}  // namespace popxl
