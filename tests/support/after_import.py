"""Patching modules in every process of a test, Ray's and vLLM's workers included."""

import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from pathlib import Path


class _AfterImport(MetaPathFinder):
    def __init__(self, patches):
        self._patches = dict(patches)

    def find_spec(self, name, path, target=None):
        if name not in self._patches or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            self._patches.pop(name)(module)

        spec.loader.exec_module = execute_and_patch
        return spec


def after_import(patches):
    """Calls each function with its module once that is imported, so that a process pays only for those it needs."""
    if not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        assert "torch" not in sys.modules, "the patches have to be there before torch is imported"
        sys.meta_path.insert(0, _AfterImport(patches))


def path_with(startup):
    """A `PYTHONPATH` under which Python starts with that folder's `sitecustomize`, which can import the tests."""
    folders = [startup, Path(__file__).parents[2], *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return os.pathsep.join(dict.fromkeys(str(each) for each in folders if each))
