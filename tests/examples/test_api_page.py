import re
from pathlib import Path

import pytest
import torch

from kernelcut._ops.plan.contents import SharedRun, shared_runs

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)


def run_blocks(page, device):
    names = {}
    with torch.device(device):
        for block in blocks(page, "python"):
            exec(block, names)
    return names


def test_the_api_page(device):
    names = run_blocks("api.md", device)
    assert torch.equal(names["k_cache"][1, 18], names["k"][1, 0])


def test_the_tutorial_prints_what_it_shows(device, capsys):
    run_blocks("tutorial.md", device)
    assert capsys.readouterr().out == blocks("tutorial.md", "text")[0]


def test_the_shared_pages_page():
    names = run_blocks("shared-pages.md", "cpu")
    assert shared_runs(names["plan"]) == [SharedRun(frozenset({0, 2}), range(256))]
    assert names["out"].isfinite().all()


def test_the_masks_page(device):
    assert run_blocks("masks.md", device)["out"].isfinite().all()


@pytest.mark.except_on("sycl")
def test_the_caches_page(device):
    assert run_blocks("caches.md", device)["out"].isfinite().all()
