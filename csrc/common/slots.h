// The slots of a paged cache to which a write sends its tokens.
#pragma once

#include <cstdint>

#include "common/inline.h"

namespace kernelcut {

struct Slots {
  const void* slots;  // one for each token: page * page_size + the position in that page
  int64_t slot_stride;
  bool slots_are_int64;          // else int32
  int tokens, pages, page_size;  // all at least 1

  KC_INLINE int64_t slot(int token) const {
    return slots_are_int64 ? static_cast<const int64_t*>(slots)[token * slot_stride]
                           : static_cast<const int32_t*>(slots)[token * slot_stride];
  }
  KC_INLINE int64_t capacity() const { return int64_t{pages} * page_size; }
  KC_INLINE bool holds(int64_t slot) const { return slot >= 0 && slot < capacity(); }
};

}  // namespace kernelcut
