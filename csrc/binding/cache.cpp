// The write of new K and V to a paged cache.
#include "binding/cache_op.h"
#include "binding/element_rows.h"
#include "binding/nvfp4_cache.h"
#include "binding/slot_mapping.h"
#include "reshape_and_cache_call.h"

namespace kernelcut::cache {
namespace {

// The arguments for the keys, or those for the values.
struct Side {
  Tensor source, cache, scale, scale_cache;
};

TensorView checked_rows(const Tensor& tensor, const Tensor& key, CacheWriteParams& p) {
  require_same_device(tensor, key);
  require_dense_rows(tensor);
  p.wide_packets &= suits_wide_packets(tensor);
  return view_of(tensor);
}

TensorView checked_scale_cache(const Side& side, const CacheWriteParams& p) {
  Tensor scales = side.scale_cache;
  scales.name = side.scale.name;
  if (p.cache_type == DType::kNVFP4 || is_quantised(p.source_type)) {
    reject(scales, "not have a scale for each token ",
           is_quantised(p.source_type) ? "that is quantised already" : "of an NVFP4 cache");
  }
  const TokenScalars table = token_scalars_of(scales, side.source, p.pages, p.page_size, p.heads);
  if (table.of_page.format != HeadScalars::Format::kFP32) {
    reject<TypeError>(scales, "be torch.float32 to take the scales that the write works out");
  }
  require_separate_rows(scales);
  require_apart(scales, side.cache);
  return {scales.data(), table.page_stride, table.of_page.batch_stride, table.of_page.head_stride};
}

CacheWrite check_side(const Side& side, const Side& keys, CacheWriteParams& p) {
  const Tensor &source = side.source, &cache = side.cache, &key = keys.source;
  require_same_dtype(source, key);
  require_same_dtype(cache, keys.cache);
  if (source.dims() != 3 || source.size(0) != key.size(0) || source.size(1) != p.heads) {
    reject(source, "have the shape of ", key.name, " (", key, ") in all but the head dim");
  }
  const int head_dim = checked_size(source, 2);
  const bool nvfp4 = p.cache_type == DType::kNVFP4;
  if (nvfp4 && head_dim % kNvfp4Block != 0) {
    reject(source, "have a head dim that is a multiple of ", kNvfp4Block, " for an NVFP4 cache");
  }
  const int row = nvfp4 ? head_dim / kNvfp4Block * kNvfp4BlockBytes : head_dim;
  if (!has_shape(cache, {p.pages, p.page_size, p.heads, row})) {
    reject(cache, "have shape [", p.pages, ", ", p.page_size, ", ", p.heads, ", ", row, "]");
  }
  if (int64_t{p.heads} * head_dim >= kUnbounded) {
    reject(source, "have fewer than ", kUnbounded, " elements for each token");
  }
  require_separate_rows(cache);
  CacheWrite write{checked_rows(source, key, p), checked_rows(cache, key, p), {}, head_dim};
  if (nvfp4) write.cache = nvfp4_view(cache), note_written_pages(cache);
  // Engines pass scales with unquantised caches too, where they mean nothing.
  if (side.scale_cache) {
    write.found_scales = checked_scale_cache(side, p);
  } else if (is_quantised(p.cache_type) && !is_quantised(p.source_type)) {
    if (!side.scale) {
      fail(side.scale.name, " must be a tensor when ", cache.name,
           is_fp8(p.cache_type) ? " is FP8 (" : " is quantised (", cache, "); got None");
    }
    write.scale = scalars_of(side.scale, key, p.tokens, p.heads);
  }
  return write;
}

py::object write(py::handle router, py::handle arguments) {
  const ReshapeAndCacheArguments a(arguments);
  const Side keys{a.key, a.key_cache, a.k_scale, a.k_scale_cache},
      values{a.value, a.value_cache, a.v_scale, a.v_scale_cache};
  if (!a.value != !a.value_cache) fail("value and value_cache must both be given, or both be None");
  // Values that come alone take the place of the keys.
  const bool has_keys = a.key || a.key_cache || !a.value;
  const Side k = has_keys ? keys : values, v = has_keys ? values : Side{};
  const Tensor& slots = a.slot_mapping;
  require_given(k.source), require_given(k.cache);
  if (k.source.dims() != 3) reject(k.source, "have shape [tokens, KV heads, head dim]");
  if (k.cache.dims() != 4) reject(k.cache, "have shape [pages, page size, KV heads, head dim]");

  CacheWriteParams p{};
  p.source_type = element_type(k.source);
  p.cache_type = is_bytes(k.cache) ? DType::kNVFP4 : element_type(k.cache);
  if (is_quantised(p.source_type)) require_same_dtype(k.source, k.cache);
  p.heads = checked_size(k.source, 1);
  p.pages = checked_size(k.cache, 0);
  p.page_size = checked_size(k.cache, 1);
  p.wide_packets = true;
  check_slot_mapping(slots, k.source, p);
  p.k = check_side(k, k, p);
  if (v.source) p.v = check_side(v, k, p);
  if (p.cache_type == DType::kNVFP4) require_whole_nvfp4_pages(k.cache, v.cache);
  if (overlap(v.cache, k.cache)) {
    reject(v.cache,
           "not share memory with key_cache; pass None for values that are part of the keys");
  }
  if (overlap(v.scale_cache, k.scale_cache)) reject(v.scale_cache, "not share memory with k_scale");
  for (const Tensor* cache : {&k.cache, &v.cache}) {
    require_apart(*cache, k.source);
    require_apart(*cache, v.source);
  }
  if (checks_metadata(k.source)) check_slots_exist(slots, k.cache, p);

  return run_cache_op(router, k.source, &p, p.tokens > 0 && p.heads > 0 && p.capacity() > 0);
}

const Export exported("cache_write", write);

}  // namespace
}  // namespace kernelcut::cache
