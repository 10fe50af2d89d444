"""Python's functions, classes, methods, fields and constants, by the dotted names that they were released under."""

import ast
import functools
import importlib
import inspect
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import Mock

PACKAGES = ("specserve", "specbuild")
_PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__aiter__", "__call__", "__add__"}
_KINDS = {
    inspect.Parameter.POSITIONAL_ONLY: "position",
    inspect.Parameter.POSITIONAL_OR_KEYWORD: "either",
    inspect.Parameter.KEYWORD_ONLY: "keyword",
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.VAR_KEYWORD: "**",
}
_SOME_DEFAULT = "..."  # It stands for a default that is not a plain literal.
_FIELD = object()  # It stands for a field that only instances have.


def importing_process():
    """A process in which every module of ours imports. The llmapi backend's modules import TensorRT-LLM.

    Nothing in it is called, so a placeholder will do. The process keeps that placeholder away from other tests.
    """
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_add_placeholder)


def _add_placeholder():
    sys.modules["tensorrt_llm"] = Mock()


def describe_packages():
    """A key is `module`, `module:name` or `module:Class.member`. An object's later names point to its first."""
    modules = list(_public_modules())
    found = {f"{module.__name__}:{name}": getattr(module, name) for module in modules for name in _own_names(module)}
    first = {}
    for key, value in found.items():
        if inspect.isclass(value) or inspect.isfunction(value):
            first.setdefault(id(value), key)
    pins = {module.__name__: {"kind": "module", "all": list(getattr(module, "__all__", []))} for module in modules}
    for key, value in found.items():
        pins[key] = _describe(value)
        if first.get(id(value), key) != key:
            pins[key]["same_as"] = first[id(value)]
        if pins[key]["kind"] == "class":
            pins[key]["bases"] = [name for base in value.__mro__[1:] if (name := _base_name(base, first))]
            pins |= {f"{key}.{name}": _describe_member(value, name) for name in _members(value)}
    return dict(sorted(pins.items()))


def differences(key, pin):
    """How today's object of this name would break a program that uses it as `pin` says."""
    try:
        value = resolve(key)
    except (ImportError, AttributeError) as error:
        return [f"is gone ({error})"]
    if pin["kind"] == "module":
        return [
            f"no longer lists {name} in __all__" for name in pin["all"] if name not in getattr(value, "__all__", ())
        ]
    if pin["kind"] == "value":
        if "." in key.partition(":")[2] and inspect.isfunction(value):
            return ["has become a method"]
        return [f"is {value!r}, not {pin['is']!r}"] if "is" in pin and value != pin["is"] else []
    now = _describe(value)
    if now["kind"] != pin["kind"]:
        return [f"is of the kind {now['kind']}, not {pin['kind']}"]
    found = list(_parameter_differences(pin["parameters"], now["parameters"]))
    # A name that is gone is reported under its own key.
    found += [f"is no longer a {base}" for base in pin.get("bases", ()) if not issubclass(value, _or(base, object))]
    if "same_as" in pin and _or(pin["same_as"], value) is not value:
        found.append(f"is no longer the same object as {pin['same_as']}")
    return found


def resolve(key):
    module, _, path = key.partition(":")
    value = importlib.import_module(module)
    for name in filter(None, path.split(".")):
        value = _attribute(value, name)
    return value


def _or(key, default):
    try:
        return resolve(key)
    except (ImportError, AttributeError):
        return default


def _attribute(owner, name):
    # A TypedDict's keys and a pydantic model's fields are not attributes of the class.
    return _FIELD if inspect.isclass(owner) and name in _fields(owner) else getattr(owner, name)


def _fields(kind):
    tables = ("__required_keys__", "__optional_keys__", "__dataclass_fields__", "model_fields", "_fields")
    return {name for table in tables for name in getattr(kind, table, ())}


def _public_modules():
    for package in PACKAGES:
        root = Path(importlib.import_module(package).__file__).parent
        paths = (path.relative_to(root.parent).with_suffix("") for path in root.rglob("*.py"))
        for name in sorted(".".join(path.parts).removesuffix(".__init__") for path in paths):
            if "._" not in name:
                yield importlib.import_module(name)


def _own_names(module):
    names = []
    for node in ast.parse(Path(module.__file__).read_text(encoding="utf-8")).body:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            names.append(node.name)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            names += [n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    public = [name for name in names if (name[0] != "_" or name == "__version__") and hasattr(module, name)]
    return dict.fromkeys([*public, *getattr(module, "__all__", ())])


def _is_ours(value):
    return value.__module__.partition(".")[0] in PACKAGES


def _base_name(base, public):
    if id(base) in public:
        return public[id(base)]
    return f"builtins:{base.__name__}" if base.__module__ == "builtins" and base is not object else None


def _members(kind):
    names = {name for base in kind.__mro__ if _is_ours(base) for name in vars(base)} | _fields(kind)
    return sorted(name for name in names - {"model_config"} if name[0] != "_" or name in _PROTOCOLS)


def _describe_member(kind, name):
    value = _attribute(kind, name)
    is_contract = issubclass(kind, BaseException) and name in ("code", "exit_status")
    return _describe(value) | ({"is": value} if is_contract else {})


def _describe(value):
    if inspect.isclass(value) and _is_ours(value):
        kind = "class"
    elif inspect.isroutine(value) and not isinstance(value, functools.cached_property):
        kind = "coroutine" if inspect.iscoroutinefunction(value) else "function"
    elif callable(value) and hasattr(value, "__wrapped__"):
        kind = "function"
    else:
        return {"kind": "value"}
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # Its constructor is that of a built-in type.
        return {"kind": kind, "parameters": None}
    return {"kind": kind, "parameters": [[p.name, _KINDS[p.kind], _default(p.default)] for p in parameters]}


def _default(value):
    if value is inspect.Parameter.empty:
        return None
    try:
        return repr(value) if ast.literal_eval(repr(value)) == value else _SOME_DEFAULT
    except (ValueError, SyntaxError):
        return _SOME_DEFAULT


def _parameter_differences(old, new):
    if old is None:  # Such a class, an exception for one, was called with one argument.
        required = [name for name, kind, default in new or () if default is None and "*" not in kind]
        yield from (f"has a new required parameter {name}" for name in required[1:])
        return
    if new is None:
        yield "has lost its signature"
        return
    now = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    for index, (name, kind, default) in enumerate(old):
        if "*" in kind:
            if kind not in (each[1] for each in new):
                yield f"has lost {kind}{name}"
        elif name not in now:
            yield f"has lost the parameter {name}"
        elif now[name][1] not in (kind, "either"):
            yield f"takes {name} only by {now[name][1]}"
        elif kind != "keyword" and now[name][0] != index:
            yield f"has moved {name} from position {index} to {now[name][0]}"
        elif not _keeps_default(default, now[name][2]):
            yield f"has {now[name][2] or 'no value'} as the default of {name}, not {default}"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default is None and "*" not in kind:
            yield f"has a new required parameter {name}"


def _keeps_default(old, new):
    if old is None or new is None:
        return old is None
    return old == _SOME_DEFAULT or ast.literal_eval(old) == ast.literal_eval(new)
