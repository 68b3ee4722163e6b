"""One module for each target, found by its name. To add a target, add a module with two functions:

- `seeds()` gives the inputs to start from, as bytes.
- `run(data)` gives one input to the parser. It raises only if the parser has misbehaved.

A module may also list the format's keywords in `TOKENS`, which the fuzzer then splices into inputs.
"""

import importlib
import pkgutil

NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))


def load(name):
    return importlib.import_module(f"{__name__}.{name}")
