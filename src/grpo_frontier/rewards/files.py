"""A Python file as a module that any process can import by name.

pickle sends a function as its module's name and its own, so pools and the spawn and forkserver
start methods need such a name. Here it is this module's name, a dot, and the file's path in hex.
Importing it imports this module first, which installs the finder that reads the path.
"""

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

__path__: list[str] = []  # only a package has submodules


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """With no bytecode cache, which would litter the folder and can miss a quick edit."""
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, encoded = name.rpartition(".")
        if package != __name__:
            return None
        file = os.fsdecode(bytes.fromhex(encoded))
        return spec_from_file_location(name, file, loader=_Loader(name, file))


sys.meta_path.append(_Finder)


def run_file(path: Path) -> ModuleType:
    """Run it anew, whatever it is called: `random.py` hides no library, and none hides it."""
    spec = _Finder.find_spec(f"{__name__}.{os.fsencode(path).hex()}")
    assert spec
    module = sys.modules[spec.name] = module_from_spec(spec)
    _Loader(spec.name, str(path)).exec_module(module)
    return module
