// Checks the indexer's tensors, and describes them for its kernels.
#pragma once

#include "binding/tensor.h"
#include "common/indexer_params.h"

namespace kernelcut::indexer {

// `q` is [rows, heads, dim], or [sequences, rows, heads, dim] for paged keys.
IndexerQueries queries_of(const Tensor& q, const Tensor& weights, bool paged);

IndexerKeys contiguous_keys(const Tensor& q, const Tensor& k, const Tensor& scale);

IndexerKeys paged_keys(const Tensor& q, const Tensor& kv_cache, const Tensor& block_table);

IndexerLogits given_logits(const Tensor& logits, int64_t rows, int64_t row_stride,
                           int64_t column_stride);

int32_t* given_indices(const Tensor& indices, const Tensor& logits, int rows, int64_t top_k);

// kAtLeast lets metadata go on past the rows, as the buffers of an engine do.
enum class Extent { kExact, kAtLeast };

// `rows` comes with its counts and bounds. These add its metadata, and check that where the host
// may read it.
IndexerRows with_ranges(IndexerRows rows, const Tensor& starts, const Tensor& ends,
                        const Tensor& leader, Extent extent);

IndexerRows with_lengths(IndexerRows rows, const Tensor& lengths, const Tensor& leader,
                         Extent extent);

// Checks the entries that the lengths reach, where the host may read them.
void check_pages(const IndexerParams& p, const Tensor& lengths, const Tensor& block_table);

}  // namespace kernelcut::indexer
