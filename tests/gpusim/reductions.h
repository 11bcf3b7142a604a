// The arithmetic of NCCL's reductions. Ranks are always combined in their order.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

namespace gpusim {

using Parts = std::vector<std::string>;  // each rank's bytes

struct Reduction {
  ncclRedOp_t op;
  double factor = 1;  // of a premultiplied sum
};

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, sizeof wide);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to the nearest even
  }

  operator float() const {
    uint32_t wide = uint32_t(bits) << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
  }
};

// Both tables are in the order of ncclDataType_t.
inline size_t width(ncclDataType_t type) {
  static const size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return widths[type];
}

template <class Stored, class Wide = Stored>
void reduce_as(void* out, const Parts& parts, size_t first, size_t count, Reduction how) {
  for (size_t i = 0; i < count; i++) {
    auto element = [&](size_t rank) {
      return Wide(((const Stored*)parts[rank].data())[first + i]);
    };
    Wide total = element(0);
    for (size_t rank = 1; rank < parts.size(); rank++) {
      switch (how.op) {
        case ncclProd: total *= element(rank); break;
        case ncclMax: total = std::max(total, element(rank)); break;
        case ncclMin: total = std::min(total, element(rank)); break;
        default: total += element(rank);
      }
    }
    if (how.op == ncclAvg) total /= Wide(parts.size());
    if (how.factor != 1) total *= how.factor;
    static_cast<Stored*>(out)[i] = Stored(total);
  }
}

inline void reduce(void* out, const Parts& parts, size_t first, size_t count, ncclDataType_t type,
                   Reduction how) {
  static void (*const by_type[])(void*, const Parts&, size_t, size_t, Reduction) = {
      reduce_as<int8_t>,          reduce_as<uint8_t>, reduce_as<int32_t>,
      reduce_as<uint32_t>,        reduce_as<int64_t>, reduce_as<uint64_t>,
      reduce_as<_Float16, float>, reduce_as<float>,   reduce_as<double>,
      reduce_as<BFloat16, float>,
  };
  by_type[type](out, parts, first, count, how);
}

}  // namespace gpusim
