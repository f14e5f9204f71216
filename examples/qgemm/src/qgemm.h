// A product with quantised weights. The table picks the tile for the shape.
#pragma once

#include "qgemm_tables.h"

namespace qgemm {

using Weight = GemmTable::Weight;

// Returns the kernel that ran. With none built, it throws what GemmTable::require() does.
const GemmTable::Kernel& multiply(Implementation implementation, Weight weight, int group,
                                  const Problem& problem);

}  // namespace qgemm
