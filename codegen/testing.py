"""For the tests of a library that is built with the generator."""

from .install.reachability import check_dispatch

__all__ = ["check_dispatch"]
