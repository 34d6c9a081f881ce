#include "kernels/filter_writer.h"

#include "runtime/scratch.h"

namespace popxl {
namespace {

thread_local Scratch row_scratch;

}  // namespace

std::optional<MapSpec> with_filter_rows(MapSpec map) {
  // With the filters last, they stand where an image has its channels.
  const auto rearrange = [&](auto move) {
    for (Operand* operand : operands_of(map)) move(operand->shape), move(operand->strides);
  };
  rearrange([](Dims& axes) { std::swap(axes.front(), axes.back()); });
  map = with_merged_pixels(map);
  if (map.inputs[0].rank() != 2) return std::nullopt;
  rearrange([](Dims& axes) { std::swap(axes[0], axes[1]); });
  return map;
}

FilterWriter::FilterWriter(const Filters& filters, const MapSpec& result)
    : filters_(filters), taps_(volume(filters.storage.sizes)) {
  if (const std::optional<MapSpec> rows = with_filter_rows(result)) rows_.emplace(*rows);
}

ImageRegion FilterWriter::region_of(const FilterBlock& block) const {
  return {block.group * filters_.outputs + block.outputs.first, block.outputs.count,
          block.inputs.first * taps_, block.inputs.count * taps_};
}

void FilterWriter::write(Slots slots, const FilterBlock& block, const Matrix& sums,
                         int64_t tap_stride) const {
  const auto copy = [&](const Matrix& source, int64_t rows, int64_t columns, const Matrix& target) {
    float* const first = reinterpret_cast<float*>(source.data);
    if (source.column_stride == 1) return packs_.write({first, source.row_stride}, rows, columns, target);
    packs_.write({first, source.column_stride}, columns, rows, transposed(target));
  };
  const auto of_tap = [&](int64_t tap, int64_t output) {
    Matrix matrix = from(sums, 0, output);
    matrix.data += tap * tap_stride * sizeof(float);
    return matrix;
  };
  const int64_t inputs = block.inputs.count;
  if (!rows_) {
    for (int64_t tap = 0; tap < taps_; ++tap) {
      copy(of_tap(tap, 0), inputs, block.outputs.count,
           from(filters_.matrix(slots, block.group, tap), block.inputs.first, block.outputs.first));
    }
    return;
  }
  const ImageRegion all = region_of(block);
  for (int64_t done = 0; done < all.pixels; done += kWidestVector) {
    const ImageRegion band{all.pixel + done, std::min(kWidestVector, all.pixels - done), all.channel,
                           all.channels};
    const std::optional<FloatRows> in_place = rows_->in_place(slots, band);
    const int64_t stride = scratch_stride(band.channels);
    const FloatRows rows =
        in_place ? *in_place : FloatRows{row_scratch.reserve<float>(band.pixels * stride), stride};
    if (sums.column_stride == 1 && sums.row_stride == taps_ * tap_stride) {
      copy({of_tap(0, done).data, tap_stride, 1}, band.channels, band.pixels, transposed(as_matrix(rows)));
    } else {
      for (int64_t tap = 0; tap < taps_; ++tap)
        copy(of_tap(tap, done), inputs, band.pixels,
             {reinterpret_cast<char*>(rows.data + tap), taps_, rows.stride});
    }
    if (!in_place) rows_->write(slots, band, rows);
  }
}

void FilterWriter::list_prefetches(Slots slots, const FilterBlock& block, Prefetches& prefetches) const {
  if (rows_) rows_->list_prefetches(slots, region_of(block), prefetches);
}

}  // namespace popxl
