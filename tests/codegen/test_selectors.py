import pytest

from kernelcut.codegen import UserError
from kernelcut.codegen.families.attention import FAMILY, Point, make_point

PLAIN = {("fp16", "fp16", "fp16"), ("bf16", "bf16", "bf16")}
TEN = (
    PLAIN
    | {(q, kv, q) for q in ("fp16", "bf16") for kv in ("e4m3", "e5m2")}
    | {(q, q, o) for q in ("e4m3", "e5m2") for o in ("fp16", "bf16")}
)
FP32 = {("fp32", "fp32", "fp32")}


def dtypes(plan):
    return {(point["q"], point["kv"], point["o"]) for point in plan["requested"]}


def pruned(plan):
    return {entry["rule"]: (entry["kind"], entry["count"]) for entry in plan["pruned"]}


def test_default_selection(plan):
    assert plan()["requested"] == [
        {"op": op, "q": q, "kv": q, "o": q, "head_dim": [dim, dim], "page": page}
        for op in ("prefill", "decode")
        for q in ("fp16", "bf16")
        for dim in (64, 128)
        for page in (None, 16)
    ]


@pytest.mark.parametrize(
    ("select", "fp8", "expected"),
    [
        ("", "on", TEN),
        ("", "off", PLAIN),
        ("q=* kv=* o=*", "on", TEN | FP32),
        ("q=* kv=* o=*", "", PLAIN | FP32),
        ("q=bf16", "on", {c for c in TEN if c[0] == "bf16"}),
        ("q=bf16 kv=bf16", "on", {("bf16", "bf16", "bf16")}),
        ("q=e4m3", "", {("e4m3", "e4m3", "bf16")}),
        ("q=e4m3", "on", {("e4m3", "e4m3", "bf16")}),
        ("q=e5m2 kv=* o=*", "", {c for c in TEN if c[0] == "e5m2"}),
        ("kv=e4m3", "", {("fp16", "e4m3", "fp16"), ("bf16", "e4m3", "bf16")}),
        ("q=bf16 kv=bf16,e4m3", "off", {("bf16", "bf16", "bf16")}),
        ("q=e4m3; q=fp16 kv=*", "", {("e4m3", "e4m3", "bf16"), ("fp16", "fp16", "fp16")}),
        ("!q=fp16", "", {("bf16", "bf16", "bf16")}),
    ],
)
def test_dtype_combinations(plan, select, fp8, expected):
    assert dtypes(plan(select, fp8=fp8)) == expected


def test_ten_of_the_64_combinations_are_valid(plan):
    four = "fp16,bf16,e4m3,e5m2"
    result = plan(f"op=decode q={four} kv={four} o={four} head_dim=64 page=none")
    assert dtypes(result) == TEN
    assert sum(count for _, count in pruned(result).values()) == 54


@pytest.mark.parametrize(
    "select",
    [
        "q=bfloat16 kv=torch.bfloat16,torch.float8_e4m3fn head_dim=192/128 page=None,16",
        "Q=BF16 KV=bf16, E4M3 HEAD_DIM=192 / 128 page = 16 , none",
        " ;\tpage=16,none,16\nhead-dim=192/128 kv=fp8_e4m3,bf16 q=bf16 ; ",
    ],
)
def test_usual_spellings(plan, select):
    clean = plan("q=bf16 kv=bf16,e4m3 head_dim=192/128 page=none,16")
    assert plan(select)["requested"] == clean["requested"]


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("headdim=64", "did you mean head_dim?"),
        ("q=bf61", "unknown dtype 'bf61'"),
        ("kv=fp8", "e4m3, e5m2"),
        ("op=prefil", "did you mean prefill?"),
        ("bf16", "expected axis=value"),
        ("q=", "expected axis=value"),
        ("q=bf16,kv=bf16", "a space before the next axis"),
        ("q=bf16 q=fp16", "q is given twice"),
        ("!", "needs at least one"),
        ("head_dim=64,100", "multiple of 8"),
        ("head_dim=520", "up to 512"),
        ("head_dim=0", "head_dim must be"),
        ("head_dim=64/64/64", "head_dim must be"),
        ("page=0", "page must be"),
        ("page=-16", "page must be"),
        ("q=fp16 kv=bf16", "rule kv-dtype"),
        ("q=bf16; q=e4m3 kv=e5m2", "'q=e4m3 kv=e5m2' yields no kernel: rule kv-dtype"),
        ("q=bf16 o=fp16", "rule output-dtype"),
        ("op=sparse q=e4m3", "rule sparse-query-dtype"),
        ("q=bf16; !page=*", "rule excluded"),
    ],
)
def test_mistakes_name_their_cause(refusal, select, message):
    assert message in refusal(select)


def test_options_can_empty_a_term(refusal):
    assert "rule fp8-off" in refusal("q=e4m3", fp8="off")
    assert "rule fp32-cpu-only" in refusal("q=fp32", backends="cuda")


def test_what_has_no_effect_gets_a_notice(plan):
    assert "kv=fp16 yields no kernel" in plan("q=bf16 kv=bf16,fp16")["notices"]
    assert "excludes nothing" in plan("!head_dim=256")["notices"]
    assert plan("head_dim=*; !q=fp16")["notices"] == ""


def test_pruned_tells_its_three_kinds_apart(plan):
    result = plan("q=bf16 kv=* head_dim=80 page=16; !op=prefill", backends="cpu")
    assert pruned(result) == {
        "kv-dtype": ("unsupported", 4),
        "fp8-not-requested": ("not selected", 4),
        "excluded": ("not selected", 1),
        "head-dim-tile": ("folded", 1),
        "page-at-run-time": ("folded", 1),
    }
    assert result["kernels"] == [
        {
            "name": "decode_cpu_bf16_bf16_bf16_d96",
            "backend": "cpu",
            "implementation": "cpu",
            "op": "decode",
            "q": "bf16",
            "kv": "bf16",
            "o": "bf16",
            "head_dim": [96, 96],
            "page": 16,
            "serves": {"head_dim": [[72, 72], [80, 80], [88, 88], [96, 96]], "page": "any"},
        }
    ]


@pytest.mark.parametrize(
    ("head_dim", "tile"),
    [
        (8, "64"),
        (72, "96"),
        (104, "128"),
        ("64/128", "128"),
        (136, "192"),
        ((136, 128), "192v128"),
        ("192/136", "192"),
        ("200/64", "256"),
    ],
)
def test_head_dims_fold_to_the_smallest_tile(head_dim, tile):
    point = make_point(op="prefill", q="half", head_dim=head_dim)
    assert FAMILY.kernel_name(point, "sm90") == f"prefill_sm90_fp16_fp16_fp16_d{tile}"


def test_make_point_leaves_validity_to_the_rules():
    point = make_point(op="decode", q="torch.float8_e5m2", head_dim=100, page=7)
    assert point == Point("decode", "e5m2", "e5m2", "bf16", (100, 100), 7)
    assert FAMILY.refusal(point, "cpu").name == "head-dim-step"
    with pytest.raises(UserError, match="head_dim"):
        make_point(op="decode", q="bf16", head_dim=-64)


def test_a_selection_past_the_limit_is_refused(refusal):
    pages = ",".join(map(str, range(1, 801)))
    assert "limit of 250,000" in refusal(f"q=* kv=* o=* head_dim=* page={pages}")
    sizes = ",".join(map(str, range(8, 257, 8)))
    assert "limit of 250,000" in refusal(f"head_dim={sizes} page={pages};" * 3)
