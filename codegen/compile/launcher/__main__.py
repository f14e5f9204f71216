"""A script, so that the rest of the generator is not imported."""

import os
import sys
from importlib import import_module

sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
raise SystemExit(import_module("launcher.run").main(*sys.argv[1:]))
