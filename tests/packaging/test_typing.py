"""The installed package, as a user's mypy sees it."""

import re
import subprocess
import sys
from importlib.util import find_spec

from installs import needs

import kernelcut
from kernelcut import compat

MISTAKES = """
def mistakes(q: torch.Tensor) -> None:
    kernelcut.flash_attn_varlen_func(q, q, q, q, q, 1)  # type: ignore[arg-type]
    kernelcut.compat.flash_attn_with_kvcache(q, q, q, cache_seqlen=1)  # type: ignore[call-arg]
    kernelcut.flash_attention  # type: ignore[attr-defined]
"""


@needs(find_spec("mypy"), "mypy")
def test_every_public_name_has_a_type_and_mistakes_are_caught(tmp_path):
    """Under --strict, an ignore comment that hides no error is an error."""
    names = [f"kernelcut.{name}" for name in kernelcut.__all__]
    names += [f"kernelcut.compat.{name}" for name in compat.__all__]
    reveals = "".join(f"reveal_type({name})\n" for name in names)
    (tmp_path / "user.py").write_text(f"import torch, kernelcut\n{reveals}{MISTAKES}")
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    revealed = dict(zip(names, re.findall(r'Revealed type is "(.*)"', done.stdout), strict=True))
    assert [name for name, type_ in revealed.items() if re.fullmatch("Any|.*object", type_)] == []
