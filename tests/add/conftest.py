import shutil

import pytest
from add_helpers import KERNEL, User


@pytest.fixture(scope="session")
def first_user(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("first_user"))
    assert user.add() == [KERNEL]
    return user


@pytest.fixture
def user(first_user, tmp_path):
    """One who has added KERNEL, and so has the sources that units share compiled."""
    user = User(tmp_path)
    shutil.copytree(first_user.cache, user.cache)
    return user
