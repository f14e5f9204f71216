"""The mutation test: one build holds every planted bug, and ``verify`` must catch each alone."""

import json
from pathlib import Path

import pytest
from installs import ROOT, Install
from planted_bugs import BUGS, SELECT
from planting import plant

each_bug = pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """What verify found wrong, by bug, and by kernel for when no bug is awake."""
    install = Install(tmp_path_factory.mktemp("planted"))
    plant(BUGS, install.source / "csrc")
    install.build(select=SELECT, backends="cpu")
    script = Path(__file__).with_name("run_planted.py")
    log = install.run(install.python, script, env={"OMP_NUM_THREADS": "1"})  # it forks
    return json.loads(log.splitlines()[-1])


@each_bug
def test_its_place_is_still_in_the_source(bug):
    assert bug.insertions((ROOT / "csrc" / bug.file).read_text(), 0)


@pytest.mark.slow
@each_bug
def test_verify_catches_it(report, bug):
    assert report[bug.kernel] == [], "the kernel fails with no bug awake"
    assert report[bug.name] is not None, "verify crashed, and so named no fault"
    assert report[bug.name], "verify passed"
