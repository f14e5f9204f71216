"""A compiler that was found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Compiler:
    path: str
    vendor: str
    version: str
