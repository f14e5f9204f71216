"""Which kernel a GPU gets, on made-up builds."""

from array import array
from unittest.mock import patch

import pytest

import kernelcut
from kernelcut._runtime import routing as _routing
from kernelcut.codegen.declare.family import Limit
from kernelcut.codegen.families.attention import FAMILY

BOTH = [(8, 0), (9, 0)]
SM80, SM90 = (f"decode_{name}_bf16_bf16_bf16_d256" for name in ("sm80", "sm90"))


def ask(head_dim=256, **features):
    return kernelcut.supports(op="decode", q="bf16", head_dim=head_dim, **features)


def call(*features):
    """What the extension asks the router for a decode at head dim 256 on the first GPU."""
    bits = sum(1 << at for at, feature in enumerate(FAMILY.features) if feature.name in features)
    point = FAMILY.make_point(op="decode", q="bf16", head_dim=256)
    key = array("i", [0, 1, 2, 0, bits, *FAMILY.encode(point)]).tobytes()
    with patch.object(_routing, "_address_of", lambda kernel, _: kernel.name):
        return _routing.current_router.get()[key] or None


@pytest.fixture
def limit(monkeypatch):
    def declare(*implementations):
        rule = Limit(
            "no-seqused",
            "head dim 256 takes no seqused_k",
            implementations,
            lambda point, features: point.head_dim[0] == 256 and "seqused_k" in features,
        )
        monkeypatch.setattr(FAMILY, "limits", (rule,))

    return declare


@pytest.mark.parametrize(
    ("archs", "gpu", "kernel"),
    [
        (BOTH, (9, 0), SM90),
        (BOTH, (8, 6), SM80),
        (BOTH, (12, 0), SM80),
        ([(8, 0)], (9, 0), SM80),
        ([(9, 0)], (9, 0), SM90),
        ([(9, 0), (10, 0)], (9, 0), SM90),
    ],
    ids=str,
)
def test_a_gpu_gets_the_best_kernel_that_it_runs(pretend, archs, gpu, kernel):
    pretend(archs, gpu)
    assert ask().kernels == (call(),) == (kernel,)


@pytest.mark.parametrize(("built", "gpu"), [("9.0", "8.0"), ("9.0", "10.0"), ("8.9", "8.6")])
def test_a_build_for_another_gpu_names_both_archs(pretend, built, gpu):
    pretend([map(int, built.split("."))], tuple(map(int, gpu.split("."))))
    with pytest.raises(kernelcut.KernelNotBuiltError) as caught:
        call()
    for text in (str(caught.value), ask().reason):
        assert f"arch is {gpu}, and this install was built for {built}" in text
        assert f"-Ckernelcut.archs='{built};{gpu}'" in text


def test_no_build_serves_an_old_gpu(pretend):
    pretend(BOTH, (7, 5), fallback="reference")
    with pytest.raises(ValueError, match=r"arch 7\.5: the kernels need 8\.0"):
        call()
    assert not ask() and ask().select is None


def test_a_limit_hands_the_call_to_the_next_kernel(pretend, limit):
    limit("sm90")
    pretend(BOTH, (9, 0))
    assert (call(), call("seqused_k"), call("causal")) == (SM90, SM80, SM90)
    for answer in (ask(seqused_k=True), ask(page=16)):
        assert answer.kernels == (SM80,)
        assert answer.passed_over == {SM90: "head dim 256 takes no seqused_k (rule no-seqused)"}
        assert SM80 in answer.reason and "no-seqused" in answer.reason
    assert "sm90" in ask(128, seqused_k=True).kernels[0]


def test_a_limit_with_no_next_kernel_says_what_to_build(pretend, limit):
    limit("sm90")
    pretend([(9, 0)], (9, 0))
    with pytest.raises(kernelcut.KernelNotBuiltError, match=r"(?s)no-seqused.*archs='9.0;8.0'"):
        call("seqused_k")


def test_a_limit_of_every_implementation_is_a_bad_argument(pretend, limit):
    limit("sm80", "sm90")
    pretend(BOTH, (9, 0))
    with pytest.raises(ValueError, match=r"no build serves .*no-seqused"):
        call("seqused_k")
    assert not ask(seqused_k=True) and ask(seqused_k=True).select is None


@pytest.mark.parametrize(
    "disable",
    [
        "implementation=sm90 head_dim=256",
        " Implementation = SM90  head_dim=200; ",
        "implementation=sm90; !head_dim=128",
    ],
)
def test_a_disabled_kernel_hands_over(pretend, disable):
    pretend(BOTH, (9, 0), disable=disable)
    assert ask().kernels == (call(),) == (SM80,)
    assert ask().passed_over == {SM90: "KERNELCUT_DISABLE turns it off"}
    assert ask(128).kernels == ("decode_sm90_bf16_bf16_bf16_d128",)


def test_disabling_the_last_kernel_is_loud(pretend):
    pretend([(9, 0)], (9, 0), disable="implementation=sm90")
    with pytest.raises(kernelcut.KernelNotBuiltError, match=r"(?s)DISABLE.*archs='9.0;8.0'"):
        call()
    pretend(BOTH, (9, 0), disable="backend=cuda")
    with pytest.raises(kernelcut.KernelNotBuiltError, match="DISABLE") as caught:
        call()
    assert "pip" not in str(caught.value)


def test_mistakes_in_the_switches(pretend):
    pretend(BOTH, (9, 0), disable="implementation=sm09")
    with pytest.raises(ValueError, match=r"KERNELCUT_DISABLE.*'sm09'.*sm90"):
        call()
    pretend(BOTH, (9, 0), disable="head_dim=64")
    with pytest.warns(RuntimeWarning, match="matches no built kernel"):
        assert call() == SM90
    pretend(BOTH, (9, 0), fallback="torch")
    with pytest.raises(ValueError, match="KERNELCUT_FALLBACK must be reference, build or none"):
        call()
    with pytest.raises(TypeError, match="dropout is not a feature of attention, which has causal"):
        ask(dropout=0.1)


@pytest.mark.parametrize("off", ["0", "None"])
def test_a_switch_that_is_set_to_off_does_nothing(pretend, off, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pretend(BOTH, (9, 0), disable=off, record=off)
    assert call() == SM90 and not ask(head_dim=64)
    assert list(tmp_path.iterdir()) == []


def test_recording_needs_a_path(pretend):
    pretend(BOTH, (9, 0), record="1")
    with pytest.raises(ValueError, match="KERNELCUT_RECORD must be a path"):
        ask()


def test_with_q_v_the_head_dim_may_be_that_of_q_alone(pretend):
    pretend(BOTH, (9, 0), select="q=bf16 head_dim=128,576/512")
    assert ask((64, 512), q_v=True) == ask((576, 512), q_v=True)
    assert ask((64, 512), q_v=True) and not ask((128, 512), q_v=True)
    assert "head_dim=192/128" in ask((64, 128), q_v=True, device="cpu").select


def test_sparse_attention_is_asked_about_with_its_own_arguments(pretend):
    pretend(BOTH, (9, 0), select="op=sparse")
    assert kernelcut.supports(op="sparse", s_aux=True, return_softmax_lse=True, num_splits=1)
    with pytest.raises(TypeError, match="causal is not a feature of sparse"):
        kernelcut.supports(op="sparse", causal=True)
