"""Import a suspect's Python code as a new process would, so that two suspects never share a module."""

import importlib
import pkgutil
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

_INSTALLATION_PATHS = (
    *(
        sysconfig.get_path("stdlib"),
        sysconfig.get_config_var("DESTSHARED") or sysconfig.get_path("platstdlib"),
    ),
    *(*site.getsitepackages(), site.getusersitepackages()),
)
# These are never replaced, since this process is running them.
_SHARED_PACKAGES = frozenset({"sslwm", "__main__", "__mp_main__", *sys.builtin_module_names})
# `sys.modules` and `sys.path` are global, so one scope is active at a time.
_ACTIVATION_LOCK = threading.RLock()


class ImportScope:
    """The modules and the search path of the code in `directory`, which exist only while it is active.

    Installed libraries are shared with the process, unless a module in `directory` has the same name.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._search_path = [str(directory), *sys.path]
        self._modules: dict[str, ModuleType] = {}
        self._local_packages: set[str] = set()
        # Installed modules that the entry file must not shadow, since it may import them itself.
        self._unshadowed_packages: set[str] = set()

    def import_module(self, name: str) -> ModuleType:
        """Import the dotted `name` from the directory, or else from the process's search path."""
        self._scan_directory()
        with self.activate():
            return importlib.import_module(name)

    def execute_file(self, path: Path, source: bytes) -> ModuleType:
        """Execute `source`, the content of the file at `path`, as a new module. No bytecode cache is read."""
        name = path.stem
        if _is_installed(name) or name in _SHARED_PACKAGES:
            self._unshadowed_packages.add(name)
            name = f"_sslwm_suspect_{name}"
        spec = spec_from_file_location(name, path)
        assert spec is not None
        module = self._modules[name] = module_from_spec(spec)
        self._scan_directory()
        with self.activate():
            exec(compile(source, path, "exec"), vars(module))
        return module

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Install this scope's modules and search path, and restore those of the process afterwards."""
        with _ACTIVATION_LOCK:
            private_packages = self._local_packages | set(map(_get_package_name, self._modules))
            hidden_modules = _remove_modules(private_packages)
            process_names, process_path = set(sys.modules), sys.path
            process_dont_write_bytecode = sys.dont_write_bytecode
            sys.modules.update(self._modules)
            sys.path = self._search_path
            # Bytecode is validated by size and by time in whole seconds, so it can outlive an edit.
            sys.dont_write_bytecode = True
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)
                self._search_path, sys.path = sys.path, process_path
                sys.dont_write_bytecode = process_dont_write_bytecode
                new_packages = {name for name in sys.modules.keys() - process_names if _is_user_package(name)}
                self._modules = _remove_modules(private_packages | new_packages)
                sys.modules.update(hidden_modules)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """As a meta path finder, resolve the entry file's name to the installed module."""
        return PathFinder.find_spec(name, _INSTALLATION_PATHS) if name in self._unshadowed_packages else None

    def _scan_directory(self) -> None:
        importlib.invalidate_caches()
        names = {module.name for module in pkgutil.iter_modules([str(self._directory)])}
        # A directory without __init__.py is a namespace package, which never shadows a regular one.
        names |= {
            entry.name
            for entry in self._directory.iterdir()
            if entry.name in sys.modules and _get_origin(entry.name) is None and not _is_installed(entry.name)
        }
        self._local_packages = {
            name for name in names - _SHARED_PACKAGES - self._unshadowed_packages if _can_reimport(name)
        }


def _get_package_name(module_name: str) -> str:
    return module_name.partition(".")[0]


def _get_spec(module_name: str) -> ModuleSpec | None:
    return getattr(sys.modules.get(module_name), "__spec__", None)


def _get_origin(module_name: str) -> str | None:
    spec = _get_spec(module_name)
    return spec.origin if spec else None


def _remove_modules(packages: set[str]) -> dict[str, ModuleType]:
    """Remove the top-level `packages` and their submodules from `sys.modules`, and return them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _get_package_name(name) in packages}


def _is_installed(package: str) -> bool:
    return (
        package in sys.stdlib_module_names or PathFinder.find_spec(package, _INSTALLATION_PATHS) is not None
    )


def _can_reimport(package: str) -> bool:
    """Frozen modules cannot be shadowed, and most compiled extensions can be loaded only once."""
    if package not in sys.modules:
        return True
    specs = (_get_spec(name) for name in list(sys.modules) if _get_package_name(name) == package)
    return _get_origin(package) != "frozen" and not any(
        spec and isinstance(spec.loader, ExtensionFileLoader) for spec in specs
    )


def _is_user_package(module_name: str) -> bool:
    """Return whether an imported module is a top-level one from outside the Python installation."""
    if "." in module_name or module_name in _SHARED_PACKAGES or (spec := _get_spec(module_name)) is None:
        return False
    locations = (
        [spec.origin] if spec.has_location and spec.origin else list(spec.submodule_search_locations or ())
    )
    is_installed = all(any(map(Path(location).is_relative_to, _INSTALLATION_PATHS)) for location in locations)
    return not is_installed and _can_reimport(module_name)
