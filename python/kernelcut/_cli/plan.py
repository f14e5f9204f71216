"""``kernelcut plan``: the generator's own command."""

from kernelcut.codegen.cli import add_plan_arguments as add_arguments, run_plan as run

__all__ = ["add_arguments", "run"]
