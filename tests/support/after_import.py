"""Patching modules in every process of a test, Ray's and vLLM's workers included."""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_patches = {}  # by the module's name


class _AfterImport:
    """A finder for `sys.meta_path`."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name not in _patches or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            _patches[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


def after_import(patches):
    """Calls each function with its module once that is imported, so that a process pays only for those it needs."""
    if not _patches:
        sys.meta_path.insert(0, _AfterImport)
    for name in patches.keys() - _patches.keys():
        assert name not in sys.modules, f"the patch has to be there before {name} is imported"
        _patches[name] = patches[name]


def startup_path():
    """A `PYTHONPATH` under which Python starts with `startup/sitecustomize.py`, which can import the tests."""
    here = Path(__file__).parent
    folders = [here / "startup", here.parents[1], *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return os.pathsep.join(dict.fromkeys(str(each) for each in folders if each))
