import pytest
from installs import Install


@pytest.fixture(scope="session")
def new_install(tmp_path_factory):
    return lambda: Install(tmp_path_factory.mktemp("install"))
