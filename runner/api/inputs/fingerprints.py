"""Hashes what a function does, so that a resume can tell whether it was given the same one.

A pickle's bytes cannot serve. They hold file names, line numbers and the order of sets, which differ between two
kernels that ran the same cells. So this hashes a function's instructions, its defaults and the variables that it uses,
and goes on through the functions, classes and objects among those. What a worker would import counts by its name.
"""

import copyreg
import dis
import functools
import inspect
import json
import sys
import typing
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from contextlib import suppress
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import xxhash

from runner.api.inputs.pickling import is_importable, is_instance, is_pickled_by_name, module_file, special_reduction
from runner.core.hashing import digest

CODE = ""  # among an object's parts, the name of all that is not one of its variables

# The compiler chooses these by the layout of the lines, and by whether a name was imported in the same cell.
_IGNORED_INSTRUCTIONS = ("NOP", "PUSH_NULL", "EXTENDED_ARG")
_SAME_INSTRUCTIONS = {"LOAD_METHOD": "LOAD_ATTR"}
_GLOBAL_INSTRUCTIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_SIGNATURE_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_COROUTINE | inspect.CO_GENERATOR
_HEAP_TYPE = 1 << 9  # the flag of a class that was made at run time
# Python fills these in. They say where a class was defined, or repeat what its methods and attributes say.
_IGNORED_CLASS_ATTRIBUTES = (
    *("__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "__annotations__"),
    *("__dataclass_params__", "_abc_impl", "__signature__"),
)


def variables(value: Any) -> dict[str, Any]:
    """Return by name the values that a callable works with: a function's globals and closure, or an object's fields."""
    if isinstance(value, FunctionType):
        if is_pickled_by_name(value):
            return {}
        found = {name: value.__globals__[name] for name in _global_names(value.__code__) if name in value.__globals__}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has not been assigned yet
                found[name] = cell.cell_contents
        return found | _own_submodules(found, value.__code__)
    if type(value) is functools.partial:
        positional = {f"argument {number}": argument for number, argument in enumerate(value.args, 1)}
        return {"the wrapped function": value.func, **positional, **value.keywords}
    return {}


def _own_submodules(found: Mapping[str, Any], code: CodeType) -> dict[str, ModuleType]:
    """Return the user's modules that code reaches through their package, as in `package.module.function()`."""
    submodules = {}
    packages = [value for value in found.values() if isinstance(value, ModuleType)]
    for package in packages:
        for name in _all_names(code):
            module = sys.modules.get(f"{package.__name__}.{name}")
            if module and module_file(module) and module.__name__ not in submodules:
                submodules[module.__name__] = module
                packages.append(module)
    return submodules


def _all_names(code: CodeType) -> Iterator[str]:
    """Yield the global names and the attributes that code uses, also in the functions within it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_names(constant)


def _global_names(code: CodeType) -> Iterator[str]:
    """Yield the global names that code uses, also in the functions and comprehensions within it."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in _GLOBAL_INSTRUCTIONS:
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _is_derived_attribute(name: str) -> bool:
    """True for an attribute that Python or pydantic gives a class. Those of pydantic hold memory addresses."""
    if name.startswith("__pydantic_"):
        return name != "__pydantic_fields__"
    return name in _IGNORED_CLASS_ATTRIBUTES


def _lasting_tokenizer_state(tokenizer: Any) -> dict[str, Any]:
    """Return the attributes of a transformers tokenizer, without what its last call has left in them."""
    state = {name: item for name, item in vars(tokenizer).items() if name != "deprecation_warnings"}
    for name, item in state.items():
        if is_instance(item, "tokenizers", "Tokenizer"):
            state[name] = json.dumps(json.loads(item.to_str()) | {"padding": None, "truncation": None})
    return state


class Fingerprint:
    """The hashes of one function or class, with the modules that it needs."""

    def __init__(self, root: Any) -> None:
        self.imported_modules: set[str] = set()  # which a worker imports
        self.modules_by_value: set[str] = set()  # which it cannot
        self.inner_imports: set[str] = set()  # which its code imports when it runs
        self._root = root
        self._seen: dict[int, tuple[Any, str]] = {}  # by id. Each value is held, so that its id is not used again.
        self.parts = {CODE: self._hash_part(root, is_root=True)}
        for name, value in variables(root).items():
            self.parts[name] = self._hash_part(value, is_root=False)

    def _hash_part(self, value: Any, *, is_root: bool) -> str:
        """Return the hash of the root without its variables, or of one variable."""
        self._seen = {id(self._root): (self._root, "itself")}
        if not is_root:
            return self._hash(value)
        return digest(self._describe(value))

    def _hash(self, value: Any) -> str:
        """Return a string that is the same in every process for an equal value."""
        if value is None or value is Ellipsis or type(value) in (bool, float, complex):
            return repr(value)
        if type(value) is int:
            return hex(value)  # repr refuses a very long one
        if type(value) is str:
            return "str " + xxhash.xxh3_128_hexdigest(value.encode(errors="surrogatepass"))
        if type(value) in (bytes, bytearray):
            return "bytes " + xxhash.xxh3_128_hexdigest(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "a cycle")
            used = {name: self._hash(item) for name, item in variables(value).items()}
            self._seen[id(value)] = (value, digest([self._describe(value), used]))
        return self._seen[id(value)][1]

    def _describe(self, value: Any) -> Any:
        """Return JSON data that stands for a value, without what `variables` gives."""
        if type(value) in (list, tuple):
            return [type(value).__name__, [self._hash(item) for item in value]]
        if type(value) in (set, frozenset):
            return ["set", sorted(map(self._hash, value))]
        if type(value) in (dict, MappingProxyType):
            return ["dict", self._describe_items(value)]
        if isinstance(value, CodeType):
            return self._describe_code(value)
        if isinstance(value, ModuleType):
            return self._describe_module(value)
        if isinstance(value, FunctionType | type):
            return self._describe_definition(value)
        if type(value) is functools.partial:
            return "partial"
        return self._describe_object(value)

    def _describe_items(self, mapping: Mapping[Any, Any]) -> list[tuple[str, str]]:
        """Return a mapping's hashed items, sorted, since a dict that was built from a set has that set's order."""
        return sorted((self._hash(key), self._hash(item)) for key, item in list(mapping.items()))

    def _note_module(self, name: str | None) -> None:
        """Record that the object needs this module, or something that it defines."""
        if not name:
            return
        if is_importable(name):
            self.imported_modules.add(name)
        else:
            self.modules_by_value.add(name)

    def _describe_module(self, module: ModuleType) -> Any:
        """Return a module's name, or the content of one that a worker cannot import."""
        self._note_module(module.__name__)
        if is_importable(module.__name__):
            return ["module", module.__name__]
        return self._describe_items({name: item for name, item in vars(module).items() if not name.startswith("__")})

    def _describe_definition(self, value: FunctionType | type) -> Any:
        """Return the name of a function or class that a worker imports, and the content of any other."""
        is_built_in = isinstance(value, type) and not value.__flags__ & _HEAP_TYPE
        if is_built_in or is_pickled_by_name(value):
            self._note_module(value.__module__)
            return ["imported", value.__module__, value.__qualname__]
        if not is_importable(value.__module__):
            self._note_module(value.__module__)
        if isinstance(value, FunctionType):
            return [
                self._hash(part) for part in (value.__code__, value.__defaults__, value.__kwdefaults__, vars(value))
            ]
        attributes = {name: item for name, item in vars(value).items() if not _is_derived_attribute(name)}
        return [value.__name__, self._hash(value.__bases__), self._describe_items(attributes)]

    def _describe_code(self, code: CodeType) -> Any:
        """Return the signature and the instructions of code, without its name, file, line numbers or docstring."""
        bytecode: Any = dis.Bytecode(code)
        kept: list[Any] = []
        places = {}  # for each offset, the index of the next instruction that is kept
        for instruction in bytecode:
            places[instruction.offset] = len(kept)
            if instruction.opname not in _IGNORED_INSTRUCTIONS:
                kept.append(instruction)

        instructions = []
        for instruction in kept:
            argument = instruction.argval
            if instruction.opcode in dis.hasjrel:
                argument = places[argument]
            elif instruction.opcode in dis.hasconst:  # dis leaves out the names of a call's keywords
                argument = code.co_consts[instruction.arg]
            elif instruction.opname == "IMPORT_NAME":
                self.inner_imports.add(argument)
            instructions.append((_SAME_INSTRUCTIONS.get(instruction.opname, instruction.opname), self._hash(argument)))
        handlers = [
            [places.get(offset) for offset in (entry.start, entry.end, entry.target)]
            for entry in bytecode.exception_entries
        ]
        counts = [code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount]
        return [counts, code.co_varnames, code.co_flags & _SIGNATURE_FLAGS, instructions, handlers]

    def _describe_object(self, value: Any) -> Any:
        """Return the hashed pieces from which pickle would rebuild an object."""
        kind = self._hash(type(value))
        if reduction := special_reduction(value):
            return self._hash(reduction[1])
        if isinstance(value, set | frozenset | KeysView | ItemsView):
            return [kind, sorted(map(self._hash, value))]
        if isinstance(value, ValuesView):
            return [kind, self._hash(list(value))]
        if isinstance(value, MethodType):
            return [self._hash(value.__func__), self._hash(value.__self__)]
        if isinstance(value, staticmethod | classmethod):
            return [kind, self._hash(value.__func__)]
        if isinstance(value, property):
            return self._hash((value.fget, value.fset))
        if isinstance(value, functools.cached_property):
            return [kind, self._hash(value.func)]
        if isinstance(value, typing.TypeVar):
            return repr(value)
        if is_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
            return [kind, self._hash(_lasting_tokenizer_state(value))]
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
            # Its pickle holds the address of its memory.
            content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return [str(value.dtype), list(value.shape), xxhash.xxh3_128_hexdigest(content)]

        try:
            reduce = copyreg.dispatch_table.get(type(value))
            pieces: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # such as a lock. Whether the function can be pickled at all is decided elsewhere.
            return kind
        if isinstance(pieces, str):  # the name under which its module has it
            self._note_module(getattr(value, "__module__", None))
            return [kind, pieces]
        rebuild, arguments, state, items, pairs = (*pieces, None, None, None)[:5]
        return [kind, self._hash((rebuild, arguments, state, list(items or ()), dict(pairs or ())))]
