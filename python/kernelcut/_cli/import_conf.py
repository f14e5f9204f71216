"""``kernelcut import-conf``: the generator's own command, as it is wanted before any build."""

import argparse

from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.families._sources import import_conf

run = import_conf.run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(library=LIBRARY)
    import_conf.add_arguments(parser)
