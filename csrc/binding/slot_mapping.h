// The slots to which a cache write sends its tokens.
#pragma once

#include "binding/dispatch.h"
#include "binding/views.h"
#include "common/slots.h"

namespace kernelcut {

inline void read_slots(const Tensor& slots, Slots& p) {
  p.slots = slots.data();
  p.slot_stride = slots.stride(0);
}

inline void check_slot_mapping(const Tensor& slots, const Tensor& source, Slots& p) {
  p.slots_are_int64 = slots.view.dtype == DLDataType{kDLInt, 64, 1};
  if (!p.slots_are_int64 && !(slots.view.dtype == DLDataType{kDLInt, 32, 1})) {
    reject<TypeError>(slots, "be torch.int64 or torch.int32");
  }
  require_same_device(slots, source);
  // Under a graph, engines pad the tokens but not the mapping.
  if (slots.dims() != 1 || slots.size(0) > source.size(0)) {
    reject(slots, "have shape [tokens], with at most the ", source.size(0), " tokens of ",
           source.name);
  }
  p.tokens = checked_size(slots, 0);
  read_slots(slots, p);
}

inline void check_slots_exist(const Tensor& slots, const Tensor& cache, Slots p) {
  HostCopies on_host;
  read_slots(on_host(slots), p);
  for (int token = 0; token < p.tokens; ++token) {
    if (p.slot(token) >= p.capacity()) {
      fail("slot_mapping must name one of the ", p.capacity(), " slots of ", cache.name,
           ", or be negative to skip a token; got slot_mapping[", token, "] = ", p.slot(token));
    }
  }
}

}  // namespace kernelcut
