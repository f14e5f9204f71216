import pytest


def implementations(plan):
    return {kernel["implementation"] for kernel in plan["kernels"]}


@pytest.mark.parametrize(
    ("spelling", "archs", "skipped"),
    [
        ("7.0;7.5;8.0;9.0+PTX", ["8.0", "9.0"], ["7.0", "7.5"]),
        ("8.0 9.0a", ["8.0", "9.0"], []),
        ("Hopper", ["9.0"], []),
        ("Turing;Ampere", ["8.0", "8.6"], ["7.5"]),
        ("12.0f, sm_90a, 86, 10.0, 8.6", ["8.6", "9.0", "10.0", "12.0"], []),
        ("8.9;15.0", ["8.9"], ["15.0"]),
        ("9.0;15.0", ["9.0", "12.0"], ["15.0"]),
        ("9", ["9.0"], []),
        ("8 9a 12+PTX", ["8.0", "9.0", "12.0"], []),
        ("All", ["8.0", "8.6", "8.9", "9.0", "10.0", "12.0"], []),
        ("", ["8.0", "9.0"], []),
        (" ; ", ["8.0", "9.0"], []),
    ],
)
@pytest.mark.parametrize("variable", ["TORCH_CUDA_ARCH_LIST", "KERNELCUT_ARCHS"])
def test_arch_lists(plan, monkeypatch, variable, spelling, archs, skipped):
    monkeypatch.setenv(variable, spelling)
    result = plan()
    assert result["options"]["archs"] == archs
    notices = [line.split(": ")[1] for line in result["notices"].splitlines()]
    assert notices == [f"skipping CUDA arch {arch}" for arch in skipped]


def test_where_archs_come_from(plan, monkeypatch, program):
    program("nvidia-smi", "echo 8.9; echo 8.9")
    assert plan()["options"]["archs"] == ["8.9"]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6")
    assert plan()["options"]["archs"] == ["8.6"]
    monkeypatch.setenv("KERNELCUT_ARCHS", "9.0")
    assert plan()["options"]["archs"] == ["9.0"]
    assert plan(archs="8.0")["options"]["archs"] == ["8.0"]


def test_only_an_inherited_list_may_hold_nonsense(plan, refusal, monkeypatch):
    assert "'Hoper' is not a CUDA arch" in refusal(archs="8.0;Hoper")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;Hoper")
    assert "'Hoper' is not a CUDA arch" in plan()["notices"]


def test_an_old_gpu_gets_the_cpu_backend_only_on_request(plan, refusal, program):
    program("nvidia-smi", "echo 7.5")
    assert "no CUDA arch is left" in refusal() and "set backends=cpu" in refusal()
    assert implementations(plan(backends="cpu")) == {"cpu"}
    assert "no CUDA arch is left" in refusal(backends="cuda")
    assert "no CUDA arch is left" in refusal(archs="7.5")


def test_archs_choose_the_implementations(plan):
    assert implementations(plan(archs="9.0")) == {"cpu", "sm90"}
    assert implementations(plan(archs="8.6", backends="CUDA")) == {"sm80"}
    assert plan(archs="8.6;9.0;12.0")["targets"] == {
        "sm80": {"archs": ["8.6", "12.0"], "ptx": "8.6"},
        "sm90": {"archs": ["9.0"], "ptx": None},
    }


def test_without_nvcc(plan, cli, tmp_path):
    (tmp_path / "bin" / "nvcc").unlink()
    assert plan()["options"]["backends"] == ["cpu"]
    planned = plan(backends="cuda")
    assert implementations(planned) == {"sm80", "sm90"} and "not found" in planned["notices"]
    status, _, error = cli("generate", backends="cpu,cuda", out=tmp_path / "out")
    assert status == 2 and "nvcc was not found" in error


def test_nvcc_is_found_through_cuda_home(plan, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert plan()["options"]["backends"] == ["cpu", "cuda"]


def test_unknown_values_are_refused(refusal):
    assert "unknown backend 'rocm'" in refusal(backends="cpu,rocm")
    assert "unknown fp8 mode 'maybe'" in refusal(fp8="maybe")


def test_every_option_is_an_environment_variable(plan, monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text('{"head_dim": 96}')
    options = {"select": "q=bf16", "model": tmp_path, "backends": "cuda", "archs": 9.0, "fp8": "ON"}
    by_flags = plan(**options)
    for name, value in options.items():
        monkeypatch.setenv(f"KERNELCUT_{name.upper()}", str(value))
    assert plan() == by_flags
    assert by_flags["options"]["fp8"] == "on"


def test_estimate_grows_with_kernels_and_archs(plan):
    plans = [plan("q=bf16", archs="8.0"), plan(archs="8.0"), plan(archs="8.0;8.9")]
    for figure in ("cpu_seconds", "binary_mb"):
        small, medium, large = (result["estimate"][figure] for result in plans)
        assert 0 < small < medium < large


def test_the_readable_plan(cli):
    status, out, _ = cli("plan", select="q=bf16 head_dim=64,192/128", archs="9.0")
    rows = [line.split() for line in out.splitlines()]
    assert status == 0
    assert ["prefill,decode", "bf16", "bf16", "bf16", "64,192/128", "none,16"] in rows
    assert "Kernels to compile: 8" in out
    assert "page-at-run-time" in out
    assert ["8", "selector", "term", "'q=bf16", "head_dim=64,192/128'"] in rows


def test_the_matrix_marks_each_kernel(cli):
    select = "q=bf16 head_dim=64,80; !op=prefill head_dim=80; q=fp32 head_dim=64"
    out = cli("plan", select=select, archs="9.0")[1]
    matrix = next(part for part in out.split("\n\n") if "head_dim:" in part)
    assert [line.split() for line in matrix.splitlines()] == [
        ["op", "q", "kv", "o", "for", "head_dim:", "64", "96"],
        ["prefill", "bf16", "bf16", "bf16", "cpu,sm90", "x", "."],
        ["prefill,decode", "fp32", "fp32", "fp32", "cpu", "x", "."],
        ["decode", "bf16", "bf16", "bf16", "cpu,sm90", "x", "x"],
    ]
