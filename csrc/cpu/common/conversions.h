// The conversions for a unit's dtypes, in the instruction set that runs.
#pragma once

#include "cpu/attention/attention.h"

#define KC_ISA_SOURCE "cpu/common/vector/convert.h"
#include "cpu/common/for_each_isa.h"

namespace kernelcut::cpu {

template <class Config>
Routines conversions() {
  RowReader read_kv = nullptr;  // an NVFP4 row needs its scales, and is read by its tile
  if constexpr (!kIsNvfp4<typename Config::KV>)
    read_kv = KC_FOR_ACTIVE_ISA(read_rows<typename Config::KV>);
  return {KC_FOR_ACTIVE_ISA(read_rows<typename Config::Q>), read_kv,
          KC_FOR_ACTIVE_ISA(write_row<typename Config::O>), sizeof(typename Config::KV)};
}

}  // namespace kernelcut::cpu
