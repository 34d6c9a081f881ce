// Portable float16 conversion, for kernels that work an element at a time.
#pragma once

#include <bit>
#include <cstdint>

namespace popxl {

struct Half {
  uint16_t bits;

  Half() = default;

  // Rounds to nearest, ties to even.
  explicit Half(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7fffffff;
    uint32_t rounded;
    if (magnitude >= 0x47800000) {
      rounded = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (magnitude < 0x38800000) {
      // Adding 0.5 leaves a subnormal's ten bits at the bottom of the mantissa, rounded by the FPU.
      rounded = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
    } else {
      rounded = (magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    }
    bits = static_cast<uint16_t>(rounded | ((word >> 16) & 0x8000));
  }

  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7fff;
    const float value =
        magnitude < 0x400
            ? static_cast<float>(magnitude) * 0x1p-24f
            : std::bit_cast<float>((magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000));
    return bits & 0x8000 ? -value : value;
  }
};

}  // namespace popxl
