"""Mistakes that a kernel or the binding could hold, each of which ``verify`` must catch."""

from planting import Bug

SELECT = (
    "q=bf16 kv=bf16,e4m3 head_dim=64; op=decode q=e4m3 head_dim=64; op=indexer head_dim=128; "
    "op=decode q=bf16 kv=bf16 head_dim=576/512; op=sparse q=bf16 kv=bf16; "
    "op=decode q=bf16 kv=int8,nvfp4 head_dim=64"
)
PREFILL, DECODE = (f"{op}_cpu_bf16_bf16_bf16_d64" for op in ("prefill", "decode"))
FP8_PREFILL, FP8_DECODE = (f"{op}_cpu_bf16_e4m3_bf16_d64" for op in ("prefill", "decode"))
INT8, NVFP4 = (f"decode_cpu_bf16_{kv}_bf16_d64" for kv in ("int8", "nvfp4"))
FP8_QUERY = "decode_cpu_e4m3_e4m3_bf16_d64"
MLA = "decode_cpu_bf16_bf16_bf16_d576v512"
SPARSE = "sparse_cpu_bf16_bf16_bf16_d576v512"
INDEXER, CACHE, MERGE = "indexer_cpu_e4m3_e4m3_fp32_d128", "cache_cpu", "merge_cpu"
PLAN = "plan_cpu"


def in_file(file, *rows):
    """A row is a bug's name, kernel, place and wrong code."""
    return [Bug(name, kernel, file, place, wrong) for name, kernel, place, wrong in rows]


def at(file, place, *rows):
    """A row is a bug's name, kernel and wrong code."""
    return [Bug(name, kernel, file, place, wrong) for name, kernel, wrong in rows]


ARGUMENTS = at(
    "binding/attention.cpp",
    "p.max_queries = kUnbounded;",
    (
        "q is taken to be dense",
        PREFILL,
        "if (p.q.head_stride == p.head_dim_qk) p.q.token_stride = p.heads * p.head_dim_qk",
    ),
    (
        "out is taken to be dense",
        DECODE,
        "if (p.out.head_stride == p.head_dim_v) p.out.token_stride = p.heads * p.head_dim_v",
    ),
    (
        "pages are taken to follow each other",
        DECODE,
        "if (p.k.token_stride > p.k.head_stride) p.k.page_stride = p.page_size * p.k.token_stride",
    ),
    (
        "the cache is taken to be token-major",
        DECODE,
        "if (p.v.head_stride > p.v.token_stride) p.v.head_stride = p.head_dim_v",
    ),
    (
        "v gets the strides of k",
        PREFILL,
        "if (p.head_dim_v == p.head_dim_qk && p.k.page_stride < p.v.page_stride) "
        "p.v.page_stride = p.k.page_stride",
    ),
    ("the table is taken to be dense", DECODE, "p.table_stride = p.table_width"),
    (
        "a scalar descale is ignored",
        FP8_DECODE,
        "if (!p.k_descale.batch_stride && !p.k_descale.head_stride) p.k_descale = {}",
    ),
    (
        "a descale by head is ignored",
        FP8_PREFILL,
        "if (!p.v_descale.batch_stride && p.v_descale.head_stride) p.v_descale = {}",
    ),
    ("the descale of q is ignored", FP8_QUERY, "p.q_descale = {}"),
    ("slopes by head are ignored", DECODE, "if (!p.alibi_slopes.batch_stride) p.alibi_slopes = {}"),
    ("all sequences get the first's sinks", PREFILL, "p.sinks.batch_stride = 0"),
    ("the sign of the scale is lost", DECODE, "if (p.softmax_scale < 0) p.softmax_scale *= -1"),
    ("softcap is ignored without an LSE", PREFILL, "if (!p.lse) p.softcap = 0"),
    ("a left side of 0 is unbounded", DECODE, "if (!p.window_left) p.window_left = kUnbounded"),
    (
        "a right side alone is ignored",
        PREFILL,
        "if (p.window_left == kUnbounded && p.window_right) p.window_right = kUnbounded",
    ),
    (
        "q_v gets the strides of q",
        MLA,
        "if (p.q.head_stride < p.q_v.head_stride) p.q_v.head_stride = p.q.head_stride",
    ),
    ("indices are read in whole groups of 8", SPARSE, "p.indices.count -= p.indices.count % 8"),
    ("indices are taken to be dense", SPARSE, "p.indices.stride = p.indices.count"),
)

ATTENTION = [
    *in_file(
        "cpu/attention/attention.cpp",
        ("zeros when no LSE is asked for", DECODE, "«end.factor»", "p.lse ? end.factor : 0"),
        ("splits are not rescaled", DECODE, "«rescaling(from.max[row], max)»", "1.0f"),
    ),
    *in_file(
        "cpu/attention/tile.h",
        (
            "K offsets are cut to 31 bits",
            DECODE,
            "«at.page * k.tensor->page_stride»",
            "at.page * k.tensor->page_stride & 0x7fffffff",
        ),
        (
            "V offsets of packed keys are cut to 32 bits",
            PREFILL,
            "«at.slot * v.tensor->token_stride»",
            "at.slot * v.tensor->token_stride & 0xffffffff",
        ),
        (
            "the offsets of heads are cut to 32 bits",
            DECODE,
            "«kv_head * tensor->head_stride»",
            "kv_head * tensor->head_stride & 0xffffffff",
        ),
    ),
    *in_file(
        "cpu/attention/vector/wide.h",
        ("a row's neighbours cut its sums", PREFILL, "|| «is_invariant(p)»", "false"),
    ),
    *in_file(
        "cpu/attention/vector/narrow.h",
        ("decode adds its weights in another order", PREFILL, "sum = «in_order» ?", "false"),
    ),
    *in_file(
        "common/sequence.h",
        (
            "a last page that is exactly full is the wrong one",
            DECODE,
            "«raw_table_entry(p, s, slot)»)",
            "raw_table_entry(p, s, slot - (slot && (slot + 1) * p.page_size == s.k_len))",
        ),
        (
            "the first offset is taken to be 0",
            PREFILL,
            "«p.cu_seqlens_k[index]»,",
            "index ? p.cu_seqlens_k[index] : 0",
        ),
        (
            "one key of thousands is dropped",
            FP8_QUERY,
            "length = «p.seqused_k[index]»",
            "p.seqused_k[index] - (p.seqused_k[index] > 3000)",
        ),
    ),
    *in_file(
        "common/softmax.h",
        (
            "a sink is counted twice",
            DECODE,
            "«Math::exp(sink - base)»",
            "2 * Math::exp(sink - base)",
        ),
        ("a row with no key gives NaN", PREFILL, "«total == 0.0f»", "false"),
        ("the LSE is always in base e", PREFILL, "«p.lse_base2» ? kLog2E", "false"),
        ("an endless sink overflows", DECODE, "«x == kInfinity»", "false"),
    ),
    *in_file(
        "common/padding.h",
        ("a new output keeps stale rows", DECODE, "«p.new_row_bytes / 8»; ++", "0"),
    ),
    *in_file(
        "common/sparse.h",
        (
            "a slot's page has 64 tokens",
            SPARSE,
            "«index % p.page_size»",
            "index % 64 % p.page_size",
        ),
    ),
]

MASKS = [
    *at(
        "binding/attention.cpp",
        "p.max_queries = kUnbounded;",
        (
            "a chunk is rounded up to 16 keys",
            PREFILL,
            "p.masks.chunk = (p.masks.chunk + 15) / 16 * 16",
        ),
        ("all sequences get the first's causal flag", DECODE, "p.masks.causal_stride = 0"),
        (
            "a fourth range is ignored",
            DECODE,
            "if (p.masks.range_count > 3) p.masks.range_count = 3",
        ),
        ("ranges are taken to be dense", PREFILL, "p.masks.ranges_stride = 2"),
        ("all heads get the first's mask", DECODE, "p.masks.dense.head_stride = 0"),
        ("a mask is ignored over a latent cache", MLA, "p.masks.dense.width = 0"),
        ("every rank is rank 0", PREFILL, "p.masks.rank = 0"),
    ),
    *in_file(
        "common/mask_params.h",
        ("a masked score is only very low", PREFILL, "0.0f : «-kInfinity»", "-1e30f"),
        (
            "the offsets of a mask's rows are cut to 32 bits",
            PREFILL,
            "«token * token_stride»",
            "token * token_stride & 0xffffffff",
        ),
        ("all sequences get the first's mask", DECODE, "«sequence * sequence_stride»", "0"),
        ("an fp16 bias is read as bf16", DECODE, "«format == Format::kFP16»", "false"),
    ),
    *in_file(
        "common/mask.h",
        ("a mask's first column is ignored", PREFILL, "«column < 0»", "column <= 0"),
        (
            "a range holds its end",
            DECODE,
            "«range[1]»",
            "range[1] + (range[1] < 999)",
        ),
    ),
]

CACHES = [
    *at(
        "binding/attention.cpp",
        "p.max_queries = kUnbounded;",
        (
            "V's scales by token are ignored if K has none",
            INT8,
            "if (!p.k_scales.of_page.data) p.v_scales = {}",
        ),
        (
            "a head's scales are taken to be neighbours",
            FP8_DECODE,
            "if (p.k_scales.of_page.head_stride == 2) p.k_scales.of_page.head_stride = 1",
        ),
        ("all pages get the first's scales", FP8_PREFILL, "p.v_scales.page_stride = 0"),
        ("NVFP4's own descale is ignored", NVFP4, "if (p.nvfp4) p.v_descale = {}"),
        (
            "NVFP4 pages are taken to follow each other",
            NVFP4,
            "if (p.nvfp4) p.k.page_stride = p.page_size * p.kv_heads * (p.head_dim_qk / 16 * 9)",
        ),
    ),
    *in_file(
        "cpu/attention/tile.h",
        ("an even dim of NVFP4 loses its sign", NVFP4, "bits & «15»", "7"),
    ),
    *in_file(
        "common/rounding.h",
        ("int8 is not saturated", CACHE, "«value > 127»", "false"),
    ),
    *in_file(
        "common/quantise_token.h",
        ("a row of zeros gets a scale of 0", CACHE, "«0x1p-126f»", "0.0f"),
        (
            "a scale is found for the wrong head",
            CACHE,
            "row<float>(to.page, to.token, «to.head»)",
            "0",
        ),
        ("a tie goes to the odd E2M1 code", CACHE, "«size > 2.5f * unit»", "size >= 2.5f * unit"),
    ),
]

INDEXING = [
    *in_file(
        "common/indexer_params.h",
        ("a draft sees the future", INDEXER, "«causal && range.end > 0»", "false"),
        (
            "weights are taken to be dense",
            INDEXER,
            "«head * q.weight_head_stride»",
            "int64_t{head}",
        ),
        (
            "the offsets of index pages are cut to 32 bits",
            INDEXER,
            "data + «page * page_stride»",
            "page * page_stride & 0xffffffff",
        ),
        ("-0 ranks below 0", INDEXER, "score += «0.0f»", "-0.0f"),
    ),
    *in_file(
        "cpu/indexer/top_k.h",
        ("a short row is not padded with -1", INDEXER, "k, «-1»)", "0"),
        ("every tie is taken", INDEXER, "«ties_left-- > 0»", "true"),
    ),
]

WRITES = [
    *in_file(
        "common/slots.h",
        ("slot 0 is skipped", CACHE, "«slot >= 0»", "slot > 0"),
        (
            "int32 slots are taken to be dense",
            CACHE,
            "int32_t*>(slots)[«token * slot_stride»]",
            "int64_t{token}",
        ),
    ),
    *in_file(
        "common/cache_token.h",
        ("every token gets the first's scale", CACHE, "scale.at(«from.token»", "0"),
    ),
    *in_file(
        "common/views.h",
        (
            "the offsets of written pages are cut to 32 bits",
            CACHE,
            "(data) + «page * page_stride»",
            "page * page_stride & 0xffffffff",
        ),
        ("an fp16 scale is read as bf16", CACHE, "«format == Format::kFP16»", "false"),
    ),
]

MERGES = in_file(
    "common/merge_row.h",
    ("an empty state's NaN gets through", MERGE, "«share == 0»", "false"),
    ("+inf does not mark an empty state", MERGE, "«given == kInfinity»", "false"),
    (
        "one token too many has a prefix",
        MERGE,
        "«token_ >= p_.tokens_with_first»",
        "token_ > p_.tokens_with_first",
    ),
    (
        "the output's scale is ignored without an LSE",
        MERGE,
        "«p_.merged_scale» ?",
        "p_.merged.lse.data ? p_.merged_scale : nullptr",
    ),
)

PLANS = [
    *in_file(
        "common/plan/prefix_tree.h",
        (
            "rows that differ in one page are taken to agree",
            PLAN,
            "«row(i)[slot] == row(leader)[slot]» ?",
            "slot < 40 || row(i)[slot] == row(leader)[slot]",
        ),
        ("a prompt is taken for a decode", PLAN, "«queries <= p_.most_queries»", "true"),
    ),
    *in_file(
        "common/plan/make_plan.h",
        ("a nested run starts at key 0", PLAN, "p_.plan.runs[index] = run;", "run.begin = 0"),
        ("a draft has its first query's row", PLAN, "{«first_token + query»,", "first_token"),
    ),
    *in_file(
        "common/plan/schedule.h",
        ("shared keys are read again", DECODE, "{«has_runs» ? planned(p, s)", "false"),
    ),
    *in_file(
        "cpu/attention/shared_runs.cpp",
        ("a run ignores its members' masks", DECODE, "|| «p.masks.by_key» ||", "false"),
        ("a run has its leader's scales", FP8_DECODE, "«descale->batch_stride» &&", "0"),
    ),
]

BUGS = [*PLANS, *ARGUMENTS, *ATTENTION, *MASKS, *CACHES, *INDEXING, *WRITES, *MERGES]
