import re
from pathlib import Path

import torch

PAGE = Path(__file__).parents[2] / "docs" / "api.md"


def test_the_python_blocks_run_in_order(device):
    names = {}
    with torch.device(device):
        for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.M | re.S):
            exec(block, names)
    assert torch.equal(names["k_cache"][1, 18], names["k"][1, 0])
