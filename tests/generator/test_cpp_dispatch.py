"""The generated tables must answer as the declaration does, for values that no build named too."""

import itertools
import math
from dataclasses import replace

import pytest
from libraries import CPU, family, inventory, kernels, library, run_program

from kernelcut.codegen import Axis, Fold, Implementation, RoundUp, Unsupported, generate

TILES = (64, 96, 128, 256)
OTHER = Implementation("other", "cpu")


def doubled_to(width):
    tile = 32
    while tile < width:
        tile *= 2
    return tile


def widen(function):
    return Fold("tile", "widths round up", lambda p: replace(p, width=function(p.width)))


def only_when_split(p):
    widened = replace(p, width=(p.width + 63) & ~63)
    return widened if widened.split else p


FOLDS = {
    "floor": widen(lambda w: -w // 64 * -64),
    "ceil": widen(lambda w: math.ceil(w / 64) * 64),
    "bits": widen(lambda w: 1 << (w - 1).bit_length()),
    "loop": widen(doubled_to),
    "listed": widen(lambda w: min((t for t in TILES if t >= w), default=w)),
    "log": widen(lambda w: 2 ** math.ceil(math.log2(w))),
    "lookup": widen(lambda w: {80: 96, 100: 128}.get(w, w)),
    "chained": Fold("tile", "only split calls round up", only_when_split),
    "step": RoundUp("tile", "widths round up", "width", to=32),
    "tiles": RoundUp("tile", "widths round up", "width", to=TILES, on=["other"]),
    "built": RoundUp("tile", "a call takes the next built width", "width"),
}
RULES = (
    Unsupported("odd", "widths are even", lambda p, _: p.width % 2),
    Unsupported("wide", "too wide", lambda p, _: p.width > {"a": 200, "b": 300}[p.kind]),
    Unsupported("no-split", "not here", lambda p, _: p.split is True and p.kind == "b", on=["cpu"]),
)

ASK = """
for (int i : {0, 1}) for (int kind : {0, 1}) for (bool split : {false, true})
  for (int width = 1; width <= 320; ++width) try {
    using T = TABLE;
    std::puts(T::require(Implementation(i), {{}, T::Kind(kind), split, width})());
  } catch (const KernelNotBuiltError& miss) {
    std::printf("miss %s\\n", miss.select.c_str());
  } catch (const std::invalid_argument& error) {
    std::puts(std::strrchr(error.what(), '('));
  }
"""


def test_find_applies_the_rules_and_folds_of_python(tmp_path):
    families = [
        family(
            name,
            Axis.of_names("op", [name]),
            Axis.of_names("kind", ["a", "b"]),
            Axis.of_bools("split"),
            Axis.of_sizes("width", [64]),
            implementations=[CPU, OTHER],
            unsupported=RULES,
            folds=[fold],
            unit_by=(),
        )
        for name, fold in FOLDS.items()
    ]
    declared = library(tmp_path, *families)
    sources = generate(declared, tmp_path / "out", select="width=64,100; kind=b width=256")
    built = inventory(declared, sources)

    expected = []
    for each in families:
        cases = itertools.product(["cpu", "other"], "ab", [False, True], range(1, 321))
        for name, *values in cases:
            point = each.point(each.name, *values)
            if rule := each.refusal(point, "cpu", name):
                expected.append(f"(rule {rule.name})")
            else:
                kernel = built.kernel(point, name)
                expected.append(kernel.name if kernel else f"miss {each.selector([point])}")
    body = "".join(ASK.replace("TABLE", f"{name.capitalize()}Table") for name in FOLDS)
    answers = run_program(sources, body).splitlines()
    assert [pair for pair in zip(answers, expected, strict=True) if len(set(pair)) > 1][:5] == []

    def served(op, width, kind="a"):
        kernel = built.kernel(
            declared.point_of(dict(op=op, kind=kind, split=False, width=width)), "cpu"
        )
        return kernel and kernel.point.width

    assert [served("floor", 70), served("floor", 130), served("tiles", 70)] == [128, None, None]
    assert [served("built", 66), served("built", 102), served("built", 102, "b")] == [
        100,
        None,
        256,
    ]


def test_values_of_every_kind_reach_cpp(tmp_path):
    gemm = family(
        "gemm",
        Axis.of_names("type", ["kU4B8", "192/128"], cpp={"kU4B8": "char", "192/128": "short"}),
        Axis.of_bools("zero_point"),
        Axis.of_ints("group", [-1, 0, 32]),
        Axis.of_tuples("tile", [(16, 64), (64, -1)]),
        Axis.of_tuples("pair", [("char", 1), ("short", 2)], default=[("short", 2)]),
        signature="int()",
        unit_by=["type"],
        folds=[RoundUp("group", "small groups run as 32", "group", to=[-1, 0, 32])],
    )
    unit = """namespace demo {
    template <bool, int kRows, int> constexpr int rows_of_{{ name }} = kRows;
    {% for k in kernels %}
    int {{ k.name }}() {
      return int{sizeof({{ cpp.type }})} * rows_of_{{ name }}<{{ k.zero_point }}, {{ k.tile }}>
             {% if k.zero_point %} * {{ k.group }} {% endif %};
    }
    {% endfor %}
    }"""
    declared = library(tmp_path, gemm, unit=unit, rebuild=lambda o: f"make ONLY='{o['select']}'")
    select = "type=KU4B8 group=-1 tile=(16, 64); type=192/128 zero_point=true group=32 tile=64x-1"
    sources = generate(declared, tmp_path / "out", select=select)
    assert [len(source.kernels) for source in sources] == [2, 1, 0]
    body = """
    using T = GemmTable;
    for (const T::Kernel& k : T::kernels()) {
      std::printf("%s %d %d %d\\n", k.name, k.point.group, k.point.tile[1], k());
    }
    for (int group : {20, 0, 33}) try {
      const T::Point point{T::Type::k192_128, true, group, {64, -1}, T::Pair::kShort2};
      std::puts(T::require(Implementation::kCpu, point).name);
    } catch (const std::exception& error) {
      std::puts(error.what());
    }"""
    *listed, rounded, miss, command, refused = run_program(sources, body).splitlines()
    assert listed == [
        "gemm_cpu_kU4B8_nozero_point_m1_16x64_short_2 -1 64 16",
        "gemm_cpu_kU4B8_zero_point_m1_16x64_short_2 -1 64 -16",
        "gemm_cpu_192_128_zero_point_32_64xm1_short_2 32 -1 4096",
    ]
    assert rounded == "gemm_cpu_192_128_zero_point_32_64xm1_short_2"
    assert "no kernel for type=192/128 zero_point=true group=0 tile=64/-1 pair=short/2 on" in miss
    assert refused.endswith("group is one of -1, 0, 32 (rule group-values)")
    again = generate(declared, tmp_path / "again", select=command.split("'")[1])
    assert [len(source.kernels) for source in again] == [2, 2, 0]


def test_a_rule_that_looks_a_value_up_sees_those_that_round_to_a_listed_one(tmp_path):
    rounding = family(
        "f",
        Axis.of_ints("dim", [64, 128]),
        unsupported=[Unsupported("unlucky", "no", lambda p, _: p.dim in {13, 100})],
        folds=[RoundUp("next", "the next built one serves", "dim")],
    )
    sources = generate(library(tmp_path, rounding), tmp_path / "out", select="dim=128")
    body = """for (int dim : {13, 40, 100, 101, 129, 2147483647}) {
      std::printf("%d", FTable::find(Implementation::kCpu, {dim}) != nullptr);
    }"""
    assert run_program(sources, body) == "010100"


def test_a_template_that_leaves_out_a_kernel_is_refused(tmp_path):
    batched = family("f", Axis.of_bools("split"), unit_by=())
    with pytest.raises(ValueError, match="does not define f_cpu_nosplit"):
        generate(library(tmp_path, batched, unit="void {{ name }}() {}"), tmp_path / "out")


def test_the_best_implementation_follows_the_preference(tmp_path):
    declared = family(
        "f",
        Axis.of_ints("n", [1, 2, 3, 4]),
        implementations=[CPU, OTHER],
        preference=["other", "cpu"],
        unsupported=[
            Unsupported("odd", "even alone", lambda p, _: p.n % 2, on=["other"]),
            Unsupported("large", "too large", lambda p, _: p.n > 3),
        ],
    )
    sources = generate(library(tmp_path, declared), tmp_path / "out", select="n=1,2")
    assert kernels(sources) == ["f_cpu_1", "f_other_2"]
    body = """for (int n : {1, 2, 3, 4}) try {
      std::puts(FTable::require_best({Implementation::kCpu, Implementation::kOther}, {n})());
    } catch (const std::exception& error) {
      std::printf("%.35s\\n", error.what());
    }"""
    assert run_program(sources, body).splitlines() == [
        "f_cpu_1",
        "f_other_2",
        "demo has no kernel for n=3 on cpu. ",
        "no build serves n=4 on cpu: too lar",
    ]
