"""Also runs as a script, from a copy of the generator that is not installed."""

import sys
from importlib import import_module, util
from pathlib import Path

if not __package__:
    _FOLDER = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _FOLDER]
    _SPEC = util.spec_from_file_location("kernelcut_codegen", _FOLDER / "__init__.py")
    assert _SPEC and _SPEC.loader
    sys.modules[_SPEC.name] = util.module_from_spec(_SPEC)
    _SPEC.loader.exec_module(sys.modules[_SPEC.name])

raise SystemExit(import_module(f"{__package__ or 'kernelcut_codegen'}.cli").main())
