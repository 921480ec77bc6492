"""A digest of custom code by value, so that two different experiments never share a stored run."""

import ast
import dis
import importlib
import inspect
import site
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from banditlib.data.sources import compute_digest
from banditlib.errors import InputError

_SCALARS = (bool, int, float, complex, str, bytes, type(None), type(...))
_LIBRARY_DIRECTORIES = [
    Path(__file__).parents[1],
    *map(Path, [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]),
]


def get_code_name(code: Any) -> str:
    """A readable name for a function or class, with the arguments that `functools.partial` has bound."""
    if isinstance(code, _SCALARS):
        return repr(code)
    if not isinstance(code, partial):
        return getattr(code, "__qualname__", type(code).__qualname__)
    keywords = (f"{name}={get_code_name(value)}" for name, value in code.keywords.items())
    return f"{get_code_name(code.func)}({', '.join([*map(get_code_name, code.args), *keywords])})"


def compute_code_digest(value: Any) -> str:
    """Digest `value`, and all the code and data that it refers to outside installed libraries.

    Raises `InputError` if some of that can be neither read nor pickled.
    """
    return compute_digest(repr(_describe_value(value, [])).encode())


def _describe_value(value: Any, ancestors: list[int]) -> Any:
    """Nested lists of scalars, which are the same in every process."""
    if type(value) in _SCALARS:
        return value
    if id(value) in ancestors:
        return ["cycle", ancestors.index(id(value))]
    describe = partial(_describe_value, ancestors=[*ancestors, id(value)])
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, compute_digest(value.tobytes())]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return [str(value.dtype), value.tolist()]
    if type(value) in (set, frozenset):
        return sorted(repr(describe(item)) for item in value)
    return [describe(part) for part in _get_parts(value)]


def _get_parts(value: Any) -> Any:
    """The values that determine `value`."""
    if type(value) in (list, tuple, dict):
        return [type(value).__name__, *(value.items() if isinstance(value, dict) else value)]
    if isinstance(value, FunctionType):
        return _get_function_parts(value)
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        return [value.co_code, value.co_consts, *names]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        return _get_class_parts(value)
    if isinstance(value, property):
        return [value.fget, value.fset]
    if inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    try:  # what pickle would save
        parts = value.__reduce_ex__(4)
    except TypeError as error:
        raise InputError(
            f"custom code refers to a {type(value).__name__}, whose value cannot be part of a run's key; "
            "create it inside the function, or pass the data that it provides"
        ) from error
    if isinstance(parts, str):  # a global name
        return [type(value), parts]
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def _get_function_parts(function: FunctionType) -> list[Any]:
    closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
    if _is_library(function.__code__.co_filename):
        return [str(function.__module__).partition(".")[0], function.__qualname__, closure_values]
    instructions = [i for code in _walk_code(function.__code__) for i in dis.get_instructions(code)]

    def get_names(*operations: str) -> list[str]:
        return sorted({i.argval for i in instructions if i.opname in operations})

    scope = function.__globals__
    referenced = [scope[name] for name in get_names("LOAD_GLOBAL", "LOAD_NAME") if name in scope]
    referenced += [importlib.import_module(name) for name in get_names("IMPORT_NAME") if name]
    attributes, visited = get_names("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"), set()
    for module in (pending := [*closure_values, *referenced]):  # grows, to follow `package.module.function`
        if isinstance(module, ModuleType) and module not in visited and not _is_library_module(module):
            visited.add(module)
            pending += [vars(module)[name] for name in attributes if name in vars(module)]
    defaults = function.__defaults__, function.__kwdefaults__
    return [_read_source(function.__code__), *defaults, pending, vars(function)]


def _get_class_parts(cls: type) -> list[Any]:
    if _is_library_module(sys.modules.get(cls.__module__)):
        return [cls.__module__.partition(".")[0], cls.__qualname__]
    members = {
        name: member
        for name, member in vars(cls).items()
        if not name.startswith(("__", "_abc_")) or (inspect.isfunction(member) and "annotate" not in name)
    }
    return [cls.__bases__, members]


def _read_source(code: CodeType) -> str | CodeType:
    """The source without comments, which all Python versions share; or `code` if the source may differ."""
    try:
        if (path := Path(code.co_filename)).is_file():  # it may have been edited since its import
            compiled = compile(path.read_bytes(), path, "exec", dont_inherit=True)
            if code not in _walk_code(compiled):
                return code
        source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, SyntaxError):  # typed at a prompt, or part of an expression
        return code
    return code if code.co_name == "<lambda>" else source  # a line may contain several lambdas


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _is_library(filename: str) -> bool:
    return filename.startswith("<frozen") or any(map(Path(filename).is_relative_to, _LIBRARY_DIRECTORIES))


def _is_library_module(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    return _is_library(getattr(module, "__file__", None) or "<frozen>")  # built-in modules have no file
