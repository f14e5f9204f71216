"""The commands that look at an install, given a stand-in for its manifest and for the GPU."""

import json
import subprocess
import sys

import pytest
import torch

from kernelcut._runtime import manifest as _manifest
from kernelcut.codegen import Arch, Inventory
from kernelcut.codegen.declare.option import Options
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.plan import report
from kernelcut.codegen.plan.planning import make_plan


@pytest.fixture
def install(monkeypatch):
    def pretend(select, built_for=None, gpu=None):
        backends, archs = (("cpu", "cuda"), (built_for,)) if built_for else (("cpu",), ())
        settings = {option.name: option.normalise("") for option in LIBRARY.options}
        plan = make_plan(LIBRARY, Options(select, backends, archs, settings))
        manifest = json.loads(json.dumps(report.contents(plan)))
        monkeypatch.setattr(_manifest, "manifest", lambda: manifest)
        monkeypatch.setattr(_manifest, "inventory", lambda: Inventory(LIBRARY, manifest))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu is not None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A GPU")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: gpu)

    return pretend


@pytest.fixture
def doctor(command, tmp_path):
    """The exit status, and the last check of each name."""

    def run(config=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        status, out, _ = command("doctor", "--json", f"--model={tmp_path if config else ''}")
        result = json.loads(out)
        assert result["ok"] == (status == 0)
        return status, {check["name"]: check for check in result["checks"]}

    return run


def test_the_real_install(command):
    status, out, _ = command("doctor")
    assert status == 0
    assert torch.__version__ in out
    selector = _manifest.manifest()["selector"]
    answers = json.loads(command("explain", selector, "--json")[1])["points"]
    assert {answer["status"] for answer in answers} == {"selected"}


def test_a_missing_compiler_is_no_problem(doctor, install, monkeypatch):
    install("q=bf16")
    monkeypatch.setenv("CXX", "absent-c++")
    monkeypatch.setenv("CUDACXX", "absent-nvcc")
    status, checks = doctor()
    assert (status, checks["c++"]["status"], checks["cuda compiler"]["status"]) == (
        0,
        *["note"] * 2,
    )


@pytest.mark.parametrize(
    ("built_for", "gpu", "ending"),
    [
        (Arch(8, 0), (9, 0), "add 9.0 to the build's archs"),
        (Arch(10, 0), (10, 0), "vLLM's own backend"),
        (Arch(9, 0), (9, 0), None),
        (Arch(8, 0), (8, 9), None),
        (Arch(12, 0), (12, 0), None),
    ],
    ids=str,
)
def test_a_newer_gpu_with_only_the_sm80_kernels_is_told(doctor, install, built_for, gpu, ending):
    install("q=bf16", built_for, gpu)
    status, checks = doctor()
    note = checks.get("prefill speed")
    assert status == 0
    assert note["message"].endswith(ending) if ending else note is None


def test_an_old_torch(doctor, install, monkeypatch):
    install("q=bf16")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    status, checks = doctor()
    assert (status, checks["torch"]["status"]) == (1, "problem")


@pytest.mark.parametrize(
    ("built_for", "gpu", "status", "words"),
    [
        (Arch(9, 0), (9, 0), "ok", ["runs sm90"]),
        (Arch(8, 0), (9, 0), "ok", ["runs sm80"]),
        (Arch(9, 0), (8, 9), "problem", ["arch is 8.9", "built for 9.0", "archs='9.0;8.9'"]),
        (Arch(9, 0), (7, 5), "problem", ["need 8.0 or later"]),
        (Arch(9, 0), None, "note", ["finds none"]),
        (None, (9, 0), "note", ["backends=cpu,cuda"]),
    ],
)
def test_the_gpu_against_the_built_archs(doctor, install, built_for, gpu, status, words):
    install("q=bf16", built_for, gpu)
    exit_status, checks = doctor()
    assert (exit_status, checks["gpu"]["status"]) == (status == "problem", status)
    assert all(word in checks["gpu"]["message"] for word in words)


def test_a_model_that_lacks_a_kernel_is_told_what_to_add(doctor, install):
    config = {"head_dim": 120, "dtype": "bfloat16", "vision_config": {"head_dim": 72}}
    install("q=bf16")
    status, checks = doctor(config)
    missing = "op=prefill,decode q=bf16 kv=bf16 o=bf16 head_dim=72 page=none,16"
    assert (status, checks["model"]["select"]) == (1, missing)
    assert "pip install" in checks["model"]["message"]
    install(f"q=bf16; {missing}")
    assert doctor(config)[0] == 0


def test_a_sparse_model_needs_its_indexer(doctor, install):
    config = {"head_dim": 128, "dtype": "bfloat16", "index_head_dim": 128, "index_topk": 512}
    install("q=bf16; op=sparse q=bf16")
    assert "op=indexer" in doctor(config)[1]["model"]["select"]
    install("q=bf16; op=sparse q=bf16; op=indexer")
    assert doctor(config)[0] == 0


GPT2 = {"model_type": "gpt2", "n_embd": 128, "n_head": 2, "n_layer": 1}


def test_a_model_without_a_dtype_needs_that_of_its_weights(doctor, install, tmp_path):
    from safetensors.torch import save_file

    install("q=bf16")
    status, checks = doctor(GPT2)
    assert (status, "q=fp32" in checks["model"]["select"]) == (1, True)
    assert "needs dtype=torch.bfloat16" in checks["model"]["message"]
    install("q=fp32,bf16")
    assert doctor(GPT2)[1]["model"]["message"].endswith("is served in fp32, bf16, not in fp16")
    save_file({"weight": torch.zeros(1).half()}, tmp_path / "model.safetensors")
    assert "q=fp16" in doctor(GPT2)[1]["model"]["select"]


def test_an_fp32_model_on_a_gpu(doctor, install):
    install("q=bf16,fp32", Arch(9, 0), gpu=(9, 0))
    status, checks = doctor(GPT2)
    assert (status, checks["model"]["status"]) == (0, "note")
    assert "on cuda arch 9.0 needs dtype=torch.bfloat16" in checks["model"]["message"]
    install("q=fp32; q=bf16 head_dim=256", Arch(9, 0), gpu=(9, 0))
    assert "q=bf16" in doctor(GPT2)[1]["model"]["select"]


def test_a_backend_that_can_never_serve_a_model(doctor, install):
    install("q=bf16", Arch(9, 0), gpu=(7, 5))
    check = doctor({"head_dim": 64, "dtype": "bfloat16"})[1]["model"]
    assert (check["status"], check["select"]) == ("note", "")
    assert "on cuda arch 7.5 is not served: no build serves" in check["message"]


def test_a_model_that_would_never_call_kernelcut(doctor, install):
    install("q=fp32")
    status, checks = doctor({"model_type": "bloom", "hidden_size": 128, "n_head": 2})
    assert (status, "never calls" in checks["model"]["message"]) == (1, True)
    assert "cannot be loaded" in doctor({"model_type": "git"})[1]["model"]["message"]


def test_a_model_whose_calls_would_be_refused(doctor, install, monkeypatch):
    from kernelcut.integrations import _layer

    install("q=fp32")
    config = {"model_type": "t5", "d_kv": 64, "num_layers": 1}
    monkeypatch.setitem(_layer._UNSUPPORTED, "position_bias", "bias")
    status, checks = doctor(config)
    assert (status, "passes position_bias" in checks["model"]["message"]) == (1, True)


def test_a_head_dim_that_only_the_model_knows(doctor, install):
    install("q=fp32")
    assert "head_dim=256" in doctor({"model_type": "videoprism"})[1]["model"]["select"]


def test_doctor_says_when_transformers_could_not_tell(doctor, install):
    install("q=fp32")
    assert "transformers" not in doctor(GPT2)[1]
    config = {"model_type": "unheard_of", "transformers_version": "5.0.0", "head_dim": 64}
    status, checks = doctor(config)
    assert "only the config" in checks["transformers"]["message"]
    assert (status, checks["model"]["status"]) == (0, "note")  # and never ok, on a guess


def test_a_checkpoint_that_names_its_caches_dtype_needs_that_kernel(doctor, install):
    scheme = {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    config = {**GPT2, "dtype": "bfloat16", "quantization_config": scheme}
    install("q=bf16")
    assert "kv=e4m3" in doctor(config)[1]["model"]["select"]
    install("q=bf16 kv=bf16,e4m3")
    assert doctor(config)[1]["model"]["status"] == "ok"


def test_an_unreadable_model_is_a_mistake(command, tmp_path):
    status, out, err = command("doctor", "--model", tmp_path)
    assert (status, out) == (2, "")
    assert "config.json" in err


def test_explain_is_about_the_install_unless_an_option_is_given(command, install):
    install("q=bf16 kv=e4m3 head_dim=96")
    question = "q=bf16 kv=e4m3 head_dim=96"
    assert "\n  in this install\n" in command("explain", question)[1]
    assert "\n  not in this plan\n" in command("explain", question, "--backends=cpu")[1]


@pytest.mark.parametrize("words", [["plan", "--config=full"], ["explain", "q=bf16"]])
def test_planning_needs_no_torch(words):
    script = f"""import sys
sys.modules["torch"] = None
from kernelcut._cli import main
sys.exit(main({words}))"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_an_extension_that_does_not_load(command, doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernelcut._runtime.manifest", None)
    status, checks = doctor()
    assert (status, checks["install"]["status"]) == (1, "problem")
    status, _, err = command("explain", "q=bf16")
    assert (status, err[:6]) == (2, "error:")


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [
        ("KERNELCUT_FALLBACK", "refrence", "problem"),
        ("KERNELCUT_DISABLE", "sm90", "problem"),
        ("KERNELCUT_FALLBACK", "reference", "note"),
        ("KERNELCUT_DISABLE", "op=merge", "note"),
    ],
)
def test_doctor_sees_the_switches(doctor, monkeypatch, name, value, status):
    assert "switches" not in doctor()[1]
    monkeypatch.setenv(name, value)
    exit_status, checks = doctor()
    assert (exit_status, checks["switches"]["status"]) == (int(status == "problem"), status)
