// The ops of the cache family. A backend has a run() for each, and fails to compile without one.
#pragma once

#include <variant>

#include "common/append_params.h"
#include "common/cache_write_params.h"
#include "common/launch.h"
#include "common/scaled_cache_params.h"

namespace kernelcut {

using CacheParams = std::variant<const CacheWriteParams*, const AppendParams*,
                                 const ScaledWriteParams*, const ScaledGatherParams*>;

}  // namespace kernelcut
