import json
import re
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from kernelcut._cli import main

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs" / "vllm.md"
# The families that have checks of their own.
RUN_ELSEWHERE = [
    "Gemma 3 with images",
    "Gemma 4 with images",
    "Qwen3.5",
    "DeepSeek-V3.2",
    "Hy4",
    "BERT",
    "Whisper",
]

# What a Python-only vLLM needs on a small CPU.
SERVER_OPTIONS = [
    *("--dtype", "float32", "--enforce-eager", "--max-model-len", "128"),
    *("--kv-cache-memory-bytes", str(64 << 20)),
]


def test_loading_the_plugin_loads_nothing_else():
    program = "import sys, kernelcut.integrations.vllm; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "vllm", "kernelcut._C"} & set(loaded)


@pytest.mark.parametrize("command", ["doctor", "add"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("", "start with a model"), ("m --x '{", "No closing quotation"), ("m", "needs vLLM")],
)
def test_mistakes_that_need_no_vllm_to_see(command, arguments, cause, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert main([command, "--vllm", arguments]) != 0
    assert cause in "".join(capsys.readouterr())


def test_the_docs_name_every_family_that_is_run():
    families = runpy.run_path(str(HERE / "in_vllm" / "families.py"))["FAMILIES"]
    rows = re.findall(r"^\| (.+?) \|.*\| Engine \|$", PAGE.read_text(), re.MULTILINE)
    assert {name for row in rows for name in row.split(", ")} == {*families, *RUN_ELSEWHERE}


@pytest.mark.slow
def test_the_checks_inside_vllm(vllm_python, vllm_environment):
    """They share one process, because vLLM is slow to import."""
    command = [vllm_python, "-m", "pytest", "--quiet", "--tb=short", "--show-capture=no"]
    subprocess.run(command, cwd=HERE / "in_vllm", env=vllm_environment, check=True, timeout=1200)


@contextmanager
def server(python, arguments, environment, log):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [python, "-m", "vllm.entrypoints.cli.main", *arguments]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait(120)


@pytest.mark.slow
def test_the_command_of_the_docs_answers_a_request(vllm_python, vllm_environment, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    _, *arguments = shlex.split(re.search(r"^vllm serve .*", PAGE.read_text(), re.MULTILINE)[0])
    name, prompt, new_tokens = arguments[1], "The capital of France is", 6
    calls, log = tmp_path / "calls", tmp_path / "log"
    environment = vllm_environment | {"ATTENTION_CALLS_FILE": str(calls)}
    with server(vllm_python, [*arguments, *SERVER_OPTIONS], environment, log) as address:
        calls.write_text("")
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "logprobs": 0}
        request = urllib.request.Request(
            f"{address}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=300) as response:
            (choice,) = json.load(response)["choices"]

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    eager = model.generate(
        **tokenizer(prompt, return_tensors="pt"),
        max_new_tokens=new_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert choice["text"] == tokenizer.decode(eager.sequences[0, -new_tokens:])
    wanted = torch.cat(eager.logits).log_softmax(-1).amax(-1).tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(wanted, abs=1e-3)
    assert len(calls.read_text().splitlines()) == new_tokens * model.config.num_hidden_layers
