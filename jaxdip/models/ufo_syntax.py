"""Static evaluation of a UFO model's Python source into records. No statement of the model is executed.

Assignments, imports of the model's own files, and `if` and `try` on constants are interpreted. Any other expression has
the value `Unknown`, which is an error only where the model uses it. Code that is not interpreted is skipped, unless it
could create or modify one of the model's objects.
"""

import ast
import builtins
import cmath
import math
import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from jaxdip.errors import ModelError
from jaxdip.models.source_files import parse_source

MAX_COMPUTED_LENGTH = 8_000_000  # characters and list items that all operations together may process

# For each class of object_library.py: the list of its instances, and its positional arguments.
_CLASSES = {
    "Particle": ("all_particles", "pdg_code name antiname spin color mass width texname antitexname charge"),
    "Parameter": ("all_parameters", "name nature type value texname lhablock lhacode"),
    "Vertex": ("all_vertices", "name particles color lorentz couplings"),
    "Coupling": ("all_couplings", "name value order"),
    "Lorentz": ("all_lorentz", "name spins structure"),
    "Function": ("all_functions", "name arguments expression"),
    "CouplingOrder": ("all_orders", "name expansion_order hierarchy"),
    "FormFactor": ("all_form_factors", "name type value"),
    "Propagator": ("all_propagators", "name numerator denominator"),
    "CTParameter": ("all_CTparameters", "name"),
    "CTVertex": ("all_CTvertices", "name"),
    "Decay": ("all_decays", ""),
    "Running": ("all_running_elements", "name"),
}
_REQUIRED_MODULES = ("parameters", "particles", "couplings", "lorentz", "vertices")
_OPTIONAL_MODULES = ("coupling_orders", "function_library")
# These hold nothing that a tree-level model needs, and are parsed only when one of their names is used.
_DEFERRED_MODULES = re.compile(r"object_library|write_param_card|build_restrict|decays|running|CT_\w+")
_DYNAMIC_BUILTINS = frozenset({"exec", "eval", "execfile", "globals", "locals", "vars"})
_READ_ONLY_BUILTINS = frozenset({"print", "len", "repr", "str", "hasattr", "isinstance", "dir"})

_SCALARS = (str, int, float, complex, type(None))
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: (1.0 * base) ** exponent,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
}
_BUILTINS = {each.__name__: each for each in (str, repr, int, float, complex, bool, abs, len)}
_MATH_NAMES = ("pi", "e", "sqrt", "exp", "log", "sin", "cos", "tan", "asin", "acos", "atan")
_LIBRARIES: dict[str, dict[str, Any]] = {
    **{module.__name__: {name: getattr(module, name) for name in _MATH_NAMES} for module in (math, cmath)},
    "sys": {"version_info": (3, 12, 0)},
    "six": {"PY2": False, "PY3": True},
}
_STRING_METHODS = frozenset({"format", "join", "replace", "lower", "upper", "strip"})
# A width or precision that has three digits or comes from an argument, in % formatting and in str.format.
_LARGE_FORMAT_FIELD = re.compile(
    r"%(?:\([^()]*+\))?[-+ #0]*+\d{0,2}\.?(?:\d{3}|\*)|%\([^()]*+\(|\{[^{}:]*+:[^{}]*?(?:\d{3}|\{)"
)


@dataclass(frozen=True)
class Unknown:
    """A value that cannot be determined statically. `has_effects` marks a function that could modify the model."""

    message: str
    has_effects: bool = False


@dataclass(eq=False, repr=False)
class Record:
    """An instance of a UFO class, with the file and line of its definition. `anti()` gives the kind "Antiparticle"."""

    kind: str
    fields: dict[str, Any]
    location: str

    def __repr__(self) -> str:
        name = self.fields.get("name")
        return name[:80] if isinstance(name, str) else self.kind


@dataclass(frozen=True)
class _Class:
    name: str


@dataclass(eq=False, repr=False)
class _Module:
    """`path` is None once evaluation of the file has started. Of a library module, only some names are known."""

    path: Path | None
    names: dict[str, Any] = field(default_factory=dict)
    is_library: bool = False


class _CaughtError(Exception):
    """An exception that the model's code would raise inside a `try` statement that handles it."""


def _iter_items(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return (*value, *value.values())
    return value if isinstance(value, list | tuple) else (value,)


def _find_handler(statement: ast.Try, exception: type[Exception]) -> ast.ExceptHandler | None:
    names = {each.__name__ for each in exception.__mro__}
    for handler in statement.handlers:
        if not handler.type or names & {getattr(node, "id", "") for node in ast.walk(handler.type)}:
            return handler
    return None


class _Package:
    """The state that the files of one model share."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.records: dict[str, list[Record]] = {kind: [] for kind in _CLASSES}
        self.library: dict[str, Any] = {kind: _Class(kind) for kind in _CLASSES}
        self.library |= {_CLASSES[kind][0]: records for kind, records in self.records.items()}
        self.modules = {path.stem: _Module(path) for path in directory.glob("*.py")}
        self.modules.setdefault("object_library", _Module(None))
        self.modules |= {name: _Module(None, dict(names), True) for name, names in _LIBRARIES.items()}
        self.computed_length = 0

    def load_module(self, module: _Module) -> dict[str, Any]:
        """Return the module's names, after evaluating its file if that has not happened yet."""
        if path := module.path:
            module.path, module.names["__name__"] = None, path.stem
            _FileEvaluator(self, path, module.names).run_block(parse_source(path).body)
        return module.names


class _FileEvaluator:
    def __init__(self, package: _Package, path: Path, names: dict[str, Any]) -> None:
        self.package, self.path, self.names = package, path, names
        self.try_statements: list[ast.Try] = []
        self.skipped_count = 0  # of skipped pieces of code that could raise an exception

    def locate_node(self, node: ast.AST) -> str:
        return f"{self.path}, line {getattr(node, 'lineno', 1)}"

    def refuse_node(self, node: ast.AST, reason: str) -> NoReturn:
        raise ModelError(f"{self.locate_node(node)}: {reason}.")

    def signal_exception(self, node: ast.AST, exception: type[Exception], reason: str) -> Unknown:
        """Pass control to an enclosing handler of `exception`, or else return an unknown value."""
        if any(_find_handler(statement, exception) for statement in self.try_statements):
            raise _CaughtError(exception)
        return Unknown(f"{self.locate_node(node)}: {reason}.")

    def charge_length(self, node: ast.AST, length: int) -> None:
        self.package.computed_length += max(length, 0)
        if self.package.computed_length > MAX_COMPUTED_LENGTH:
            self.refuse_node(
                node, f"computed strings and lists exceed the limit of {MAX_COMPUTED_LENGTH} items"
            )

    # Code that is not interpreted.

    def has_effects(self, node: ast.AST) -> bool:
        """Return whether `node` has access to anything through which it could change the model."""
        pending = [node]
        while pending:
            match pending.pop():
                case ast.Call(ast.Name(id=name), arguments) if name in _READ_ONLY_BUILTINS:
                    pending += [call for each in arguments for call in _iter_outer_calls(each)]
                case ast.Tuple([ast.Name(id="print"), *arguments]):
                    pending += [call for each in arguments for call in _iter_outer_calls(each)]
                case ast.Attribute(ast.Name(id=name), attribute, ast.Load()) if isinstance(
                    module := self.names.get(name), _Module
                ):
                    if _is_mutable(self.package.library.get(attribute, module.names.get(attribute))):
                        return True
                case ast.Name(id=name):
                    if _is_mutable(self.names.get(name)) if name in self.names else name in _DYNAMIC_BUILTINS:
                        return True
                case ast.Global():
                    return True
                case ast.ImportFrom(module=name) | ast.alias(name=name) if self.is_model_file(name or ""):
                    return True
                case other:
                    pending += ast.iter_child_nodes(other)
        return False

    def has_forward_references(self, node: ast.AST) -> bool:
        """Return whether a function reads a global name that is not defined yet, and so could be any object."""
        names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
        local: set[str | None] = {each.id for each in names if not isinstance(each.ctx, ast.Load)}
        local |= {getattr(each, key, None) for each in ast.walk(node) for key in ("arg", "name", "asname")}
        return any(
            not (each.id in local or each.id in self.names or hasattr(builtins, each.id)) for each in names
        )

    def is_model_file(self, name: str) -> bool:
        module = self.package.modules.get(name)
        return bool(module and module.path and not _DEFERRED_MODULES.fullmatch(name))

    def skip_node(self, node: ast.AST) -> Unknown:
        """Mark the names that `node` binds as unknown, or refuse it if it could change the model."""
        if self.has_effects(node):
            self.refuse_node(node, "this code could change the model, and cannot be evaluated statically")
        unknown = Unknown(f"{self.locate_node(node)}: this value cannot be evaluated statically.")
        for child in ast.walk(node):
            match child:
                case ast.Call(function) if getattr(function, "id", "") not in _READ_ONLY_BUILTINS:
                    self.skipped_count += 1
                case ast.Name(name, ast.Store() | ast.Del()) | ast.FunctionDef(name) | ast.ClassDef(name):
                    self.names[name] = unknown
                case ast.alias(name, alias):
                    self.names[alias or name] = unknown
        return unknown

    # Statements.

    def run_block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            try:
                self.run_statement(statement)
            except RecursionError:
                self.refuse_node(statement, "the statement is nested too deeply")

    def run_statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets, expression):
                value = self.evaluate_node(expression)
                for target in targets:
                    self.assign_target(target, value)
            case ast.AnnAssign(target, _, ast.expr() as expression):
                self.assign_target(target, self.evaluate_node(expression))
            case ast.AugAssign(target, operation, expression):
                old = self.evaluate_node(target)
                new = self.apply_operator(node, operation, old, self.evaluate_node(expression))
                if isinstance(old, list):
                    if not isinstance(new, list):
                        self.refuse_node(node, "this change of a list cannot be evaluated statically")
                    old[:] = new
                else:
                    self.assign_target(target, new)
            case ast.Expr(ast.Tuple([ast.Name(id="print" | "exec"), *_])):
                self.skip_node(node)
            case ast.Expr(expression):
                self.evaluate_node(expression)
            case ast.Import(aliases):
                for alias in aliases:
                    self.names[alias.asname or alias.name] = self.import_module(node, alias.name)
            case ast.ImportFrom():
                self.import_names(node)
            case ast.If(test, body, orelse) if not isinstance(condition := self.evaluate_node(test), Unknown):
                self.run_block(body if condition else orelse)
            case ast.Try():
                self.run_try(node)
            case ast.FunctionDef(name) | ast.ClassDef(name):
                message = f"{self.locate_node(node)}: {name!r} is code, which is not evaluated."
                self.names[name] = Unknown(
                    message, self.has_effects(node) or self.has_forward_references(node)
                )
                if getattr(node, "decorator_list", None) and self.path.stem != "object_library":
                    self.skip_node(node)
            case ast.Raise():
                self.signal_exception(node, Exception, "")
                self.refuse_node(node, "the model raises an exception")
            case ast.Assert() | ast.Pass():
                pass
            case _:
                self.skip_node(node)

    def run_try(self, node: ast.Try) -> None:
        self.try_statements.append(node)
        skipped_count = self.skipped_count
        try:
            self.run_block(node.body)
            continuation = node.orelse
        except _CaughtError as error:
            if not (handler := _find_handler(node, error.args[0])):
                raise
            continuation = handler.body
        finally:
            self.try_statements.pop()
        if node.handlers and self.skipped_count > skipped_count:  # which branch runs is unknown
            self.skip_node(node)
        else:
            self.run_block(continuation + node.finalbody)

    def assign_target(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(id=name):
                self.names[name] = value
                return
            case ast.Tuple(targets) | ast.List(targets) if isinstance(value, list | tuple):
                if len(targets) == len(value):
                    for each, item in zip(targets, value, strict=True):
                        self.assign_target(each, item)
                    return
            case ast.Attribute(expression, name):
                if isinstance(owner := self.evaluate_node(expression), Record | _Module):
                    (owner.fields if isinstance(owner, Record) else self.package.load_module(owner))[name] = (
                        value
                    )
                    return
            case ast.Subscript(expression, index):
                owner, key = self.evaluate_node(expression), self.evaluate_node(index)
                if isinstance(owner, dict) and self.is_flat(target, key) and not isinstance(key, list | dict):
                    owner[key] = value
                    return
        self.skip_node(target)

    def import_module(self, node: ast.stmt, name: str) -> _Module | Unknown:
        name = name.rpartition(self.package.directory.name + ".")[2]
        if module := self.package.modules.get(name):
            if not _DEFERRED_MODULES.fullmatch(name):
                self.package.load_module(module)
            return module
        reason = f"the module {name!r} is not a file of the model"
        if name.partition(".")[0] in sys.stdlib_module_names:
            return Unknown(f"{self.locate_node(node)}: {reason}.")
        return self.signal_exception(node, ModuleNotFoundError, reason)

    def import_names(self, node: ast.ImportFrom) -> None:
        if node.level <= 1 and node.module in (None, self.package.directory.name):
            for alias in node.names:
                self.names[alias.asname or alias.name] = self.import_module(node, alias.name)
            return
        module = self.import_module(node, "." * (node.level > 1) + (node.module or ""))
        for alias in node.names:
            if alias.name != "*":
                self.names[alias.asname or alias.name] = self.get_attribute(node, module, alias.name)
            elif isinstance(module, _Module):
                self.charge_length(node, len(module.names))
                self.names |= {name: each for name, each in module.names.items() if name[0] != "_"}
                if node.module == "object_library":
                    self.names |= self.package.library

    # Expressions.

    def get_attribute(self, node: ast.AST, owner: Any, name: str) -> Any:
        if isinstance(owner, Unknown):
            return owner
        if isinstance(owner, _Module):
            if owner is self.package.modules["object_library"] and name in self.package.library:
                return self.package.library[name]
            if owner.path and name.startswith("all_"):
                return Unknown(f"{self.locate_node(node)}: {name!r} is not part of a tree-level model.")
            if name in self.package.load_module(owner):
                return owner.names[name]
            if owner.is_library:
                return Unknown(f"{self.locate_node(node)}: {name!r} cannot be evaluated statically.")
            exception = ImportError if isinstance(node, ast.ImportFrom) else AttributeError
            return self.signal_exception(node, exception, f"the imported module does not define {name!r}")
        if isinstance(owner, Record) and name in owner.fields:
            return owner.fields[name]
        message = f"{self.locate_node(node)}: the attribute {name!r} cannot be evaluated statically."
        return Unknown(message, _is_mutable(owner))

    def is_flat(self, node: ast.AST, value: Any) -> bool:
        """Return whether `value` is a scalar, a record or a container of those, and charge for its length."""
        items = list(_iter_items(value))
        self.charge_length(node, sum(1 + len(each) if isinstance(each, str) else 1 for each in items))
        return all(isinstance(each, (*_SCALARS, Record)) for each in items)

    def call_function(self, node: ast.AST, function: Callable[..., Any], *arguments: Any) -> Any:
        """Apply one of this module's own functions to constants. Nested containers could take exponential time."""
        for argument in arguments:
            if not self.is_flat(node, argument):
                unknown = Unknown(f"{self.locate_node(node)}: this operation cannot be evaluated statically.")
                return next((each for each in _iter_items(argument) if isinstance(each, Unknown)), unknown)
        try:
            result = function(*arguments)
            return float(result) if isinstance(result, int) and result.bit_length() > 63 else result
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            return self.signal_exception(node, type(error), f"this operation fails: {str(error)[:80]}")

    def check_template(self, node: ast.AST, template: str, arguments: Iterable[Any]) -> None:
        """Charge for the longest string that formatting, joining or replacing can produce."""
        lengths = [
            len(str(item)) for each in arguments if self.is_flat(node, each) for item in _iter_items(each)
        ]
        self.charge_length(node, (template.count("%") + template.count("{")) * sum(lengths))
        if _LARGE_FORMAT_FIELD.search(template):
            self.refuse_node(node, "the width and precision of a format field are limited to 99")

    def apply_operator(self, node: ast.AST, operation: ast.AST, *operands: Any) -> Any:
        if type(operation) not in _OPERATORS:
            return Unknown(f"{self.locate_node(node)}: this operator is not supported.")
        match operation, operands:
            case (ast.Mult(), (int(count), str() | list() | tuple() as items)) | (
                ast.Mult(),
                (str() | list() | tuple() as items, int(count)),
            ):
                self.charge_length(node, count * len(items))
            case ast.Mod(), (str(template), arguments):
                self.check_template(node, template, [arguments])
        return self.call_function(node, _OPERATORS[type(operation)], *operands)

    def evaluate_call(self, node: ast.Call) -> Any:
        if any(isinstance(each, ast.Starred) for each in node.args) or not all(k.arg for k in node.keywords):
            return self.skip_node(node)
        if isinstance(node.func, ast.Attribute):
            owner, method = self.evaluate_node(node.func.value), node.func.attr
            function = self.get_attribute(node, owner, method)
        else:
            owner, method, function = None, "", self.evaluate_node(node.func)
        if isinstance(function, _Class):
            fields = dict(
                zip(_CLASSES[function.name][1].split(), map(self.evaluate_node, node.args), strict=False)
            )
            fields |= {str(keyword.arg): self.evaluate_node(keyword.value) for keyword in node.keywords}
            record = Record(function.name, fields, self.locate_node(node))
            self.package.records[function.name].append(record)
            return record
        if isinstance(owner, Record) and owner.kind in ("Particle", "Antiparticle") and method == "anti":
            return _conjugate_record(owner)
        if isinstance(owner, str) and method in _STRING_METHODS and not node.keywords:
            arguments = list(map(self.evaluate_node, node.args))
            if method == "format":
                self.check_template(node, owner, arguments)
                if re.search(r"\{\w*+[.\[]", owner):
                    return self.skip_node(node)
            elif arguments and isinstance(arguments[-1], str | list | tuple | dict):
                count = (
                    owner.count(arguments[0])
                    if method == "replace" and type(arguments[0]) is str
                    else len(owner)
                )
                self.charge_length(node, count * len(arguments[-1]))
            return self.call_function(node, getattr(str, method), owner, *arguments)
        if isinstance(owner, dict) and method == "get" and not node.keywords:
            return self.call_function(node, owner.get, *map(self.evaluate_node, node.args))
        if isinstance(owner, list) and method in ("append", "extend", "remove") and not node.keywords:
            self.charge_length(node, len(owner) if method == "remove" else 0)
            if self.call_function(node, getattr(owner, method), *map(self.evaluate_node, node.args)) is None:
                return None
        if callable(function) and not node.keywords:
            return self.call_function(node, function, *map(self.evaluate_node, node.args))
        name = method or getattr(node.func, "id", "")
        if isinstance(function, Unknown) and name in _CLASSES:
            raise ModelError(f"{function.message} It is needed at {self.locate_node(node)}.")
        if isinstance(function, Unknown) and function.has_effects:
            self.refuse_node(node, "this call could change the model, and cannot be evaluated statically")
        return self.skip_node(node)

    def evaluate_node(self, node: ast.expr) -> Any:
        evaluate = self.evaluate_node
        match node:
            case ast.Constant(value=value) if isinstance(value, _SCALARS):
                return (
                    value if not isinstance(value, int) or value.bit_length() < 64 else self.skip_node(node)
                )
            case ast.Attribute(owner, name):
                return self.get_attribute(node, evaluate(owner), name)
            case ast.Name(id=name):
                if name in self.names:
                    return self.names[name]
                if name in _BUILTINS:
                    return _BUILTINS[name]
                if hasattr(builtins, name) or name in _DYNAMIC_BUILTINS or name == "__file__":
                    message = f"{self.locate_node(node)}: {name!r} cannot be evaluated statically."
                    return Unknown(message, name in _DYNAMIC_BUILTINS)
                return self.signal_exception(node, NameError, f"the name {name!r} is not defined")
            case ast.Call():
                return self.evaluate_call(node)
            case ast.List(items) | ast.Tuple(items) if not any(
                isinstance(each, ast.Starred) for each in items
            ):
                return (list if isinstance(node, ast.List) else tuple)(map(evaluate, items))
            case ast.Dict(key_nodes, values) if all(key_nodes):
                keys = [evaluate(key) for key in key_nodes if key]
                if all(self.is_flat(node, key) and not isinstance(key, list | dict) for key in keys):
                    return dict(zip(keys, map(evaluate, values), strict=True))
                return Unknown(f"{self.locate_node(node)}: a key cannot be evaluated statically.")
            case ast.UnaryOp(unary, operand):
                return self.apply_operator(node, unary, evaluate(operand))
            case ast.BinOp(left, binary, right):
                return self.apply_operator(node, binary, evaluate(left), evaluate(right))
            case ast.Compare(left, [relation], [right]):
                return self.apply_operator(node, relation, evaluate(left), evaluate(right))
            case ast.BoolOp(connective, operands):
                for operand in operands:
                    if isinstance(result := evaluate(operand), Unknown):
                        return self.skip_node(node)
                    if bool(result) == isinstance(connective, ast.Or):
                        break
                return result
            case ast.IfExp(test, body, orelse) if not isinstance(condition := evaluate(test), Unknown):
                return evaluate(body if condition else orelse)
            case ast.Subscript(owner, index) if not isinstance(index, ast.Slice):
                container = evaluate(owner)
                if isinstance(container, Unknown):
                    return container
                return self.call_function(node, lambda key: container[key], evaluate(index))
            case ast.JoinedStr(parts):
                return self.call_function(node, "".join, list(map(evaluate, parts)))
            case ast.FormattedValue(part, -1, None):
                return self.call_function(node, str, evaluate(part))
        return self.skip_node(node)


def _is_mutable(value: Any) -> bool:
    if isinstance(value, Unknown):
        return value.has_effects
    if isinstance(value, tuple):
        return not all(isinstance(each, _SCALARS) for each in value)
    return isinstance(value, Record | _Class | _Module | list | dict)


def _iter_outer_calls(node: ast.AST) -> Iterator[ast.Call]:
    pending = [node]
    while pending:
        if isinstance(child := pending.pop(), ast.Call):
            yield child
        else:
            pending += ast.iter_child_nodes(child)


def _conjugate_record(record: Record) -> Record:
    """Return the result of `anti()`. The field "particle" refers to the record with the other properties."""
    if record.kind == "Antiparticle":
        original: Record = record.fields["particle"]
        return original
    fields = {name: record.fields.get(name) for name in ("spin", "mass", "width")}
    return Record(
        "Antiparticle", fields | {"name": record.fields.get("antiname"), "particle": record}, record.location
    )


def read_records(directory: Path) -> dict[str, list[Any]]:
    """Return the objects that a UFO directory defines, by class name and in the order of their definition.

    Raises:
        ModelError: a file is missing, malformed or past a limit, or the model depends on code that is not interpreted.
    """
    package = _Package(directory)
    for name in _REQUIRED_MODULES:
        if name not in package.modules:
            raise ModelError(f"The directory {str(directory)!r} is not a UFO model: it has no {name}.py.")
    for name in (*_REQUIRED_MODULES, *_OPTIONAL_MODULES, "__init__"):
        if name in package.modules:
            package.load_module(package.modules[name])
    exported = package.modules["__init__"].names if "__init__" in package.modules else {}
    for kind in ("Particle", "Parameter", "Vertex"):
        if exported.get(name := _CLASSES[kind][0], package.records[kind]) is not package.records[kind]:
            raise ModelError(f"{directory / '__init__.py'}: {name} is not the list of object_library.py.")
    return package.records
