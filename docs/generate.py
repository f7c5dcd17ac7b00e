"""Writes reference/keys.md and reference/python.md from the source. Run it with: python docs/generate.py

Keys, types and defaults come from the settings classes, and each key's meaning from keys.toml.
"""

import ast
import dataclasses
import inspect
import json
import re
import textwrap
import tomllib
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import create_model
from pydantic.fields import FieldInfo

from secagg_fl.coordinator.settings import CoordinatorSettings, FitSettings
from secagg_fl.coordinator.study.settings import KINDS, NOT_FOR_STUDIES, StudyFile
from secagg_fl.data.options import Source
from secagg_fl.model.config import ModelConfig
from secagg_fl.model.layer_specs import LAYER_TYPES
from secagg_fl.model.privacy import Privacy
from secagg_fl.privacy.budget import Budget
from secagg_fl.settings import Settings
from secagg_fl.simulation.settings import SimulationSettings
from secagg_fl.worker.settings import CoordinatorTerms, Policy, WorkerSettings

DOCS = Path(__file__).resolve().parent
PUBLIC_MODULES = {"secagg_fl": "fl", "secagg_fl.local": "fl.local"}

_TYPE_NAMES = {bool: "true or false", int: "whole number", float: "number", str: "text", dict: "table"}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
_LINE_LENGTH = 100
_CHECKED_TYPES = {
    **dict.fromkeys(("Whole", "Positive"), "int"),
    **dict.fromkeys(("AboveZero", "ZeroOrMore"), "float"),
    **dict.fromkeys(("Arguments", "Table", "Record"), "dict[str, Any]"),
    "Name": "str",
    "Output": "str",
}
_NOT_PUBLIC = {"ModelConfig.keeps_state", "ModelConfig.loss_name"}


def tables() -> dict[str, dict[str, FieldInfo]]:
    """The keys that each TOML table takes. The names are those of `table` in keys.toml."""
    a_table = FieldInfo.from_annotated_attribute(dict, None)
    layers = dict.fromkeys(LAYER_TYPES, FieldInfo.from_annotated_attribute(NoneType, None))
    for name, layer in LAYER_TYPES.items():
        layers |= {f"{name}.{key}": field for key, field in layer.model_fields.items()}
    return {
        "job": CoordinatorSettings.model_fields | FitSettings.model_fields,
        "study": {k: v for k, v in StudyFile.model_fields.items() if k not in NOT_FOR_STUDIES},
        **{f"analyses.{kind}": keys.model_fields for kind, (keys, _) in KINDS.items()},
        "config": _fields_of_dataclass(ModelConfig),
        "config.privacy": Privacy.model_fields,
        "layers": layers,
        "simulation": SimulationSettings.model_fields,
        "worker": WorkerSettings.model_fields,
        "policy": Policy.model_fields,
        "coordinators": CoordinatorTerms.model_fields,
        "dataset": Source.model_fields | {"budget": a_table},
        "budget": Budget.model_fields,
    }


def _fields_of_dataclass(kind: type) -> dict[str, FieldInfo]:
    def default(field: dataclasses.Field) -> object:
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        return ... if field.default is dataclasses.MISSING else field.default

    fields = {field.name: (field.type, default(field)) for field in dataclasses.fields(kind)}
    return create_model("Keys", __base__=Settings, **fields).model_fields


def read_meanings() -> dict[str, Any]:
    return tomllib.loads((DOCS / "keys.toml").read_text(encoding="utf-8"))


def mismatches(meanings: dict[str, Any]) -> list[str]:
    """Each key that has no meaning, and each meaning that has no key or stands twice."""
    described: dict[str, list[str]] = {}
    for section in meanings["section"]:
        if "table" in section:
            described.setdefault(section["table"], []).extend([*section["keys"], *section.get("also", ())])
    known, problems = tables(), []
    for table in sorted({*known, *described}):
        keys, listed = set(known.get(table, ())), described.get(table, [])
        problems += [f"{table}: `{key}` has no meaning" for key in sorted(keys - set(listed))]
        problems += [f"{table}: `{key}` is no key" for key in sorted(set(listed) - keys)]
        problems += [f"{table}: `{key}` stands twice" for key in sorted(keys) if listed.count(key) > 1]
    return problems


def keys_page() -> str:
    meanings, known = read_meanings(), tables()
    if problems := mismatches(meanings):
        raise ValueError(f"Correct docs/keys.toml. {'; '.join(problems)}")
    parts = [_notice("the settings classes and docs/keys.toml")]
    for section in meanings["section"]:
        parts += [section["heading"], section.get("text", "").strip()]
        if "table" in section:
            rows = (_row(key, known[section["table"]][key], entry) for key, entry in section["keys"].items())
            parts.append("\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows]))
        if "also" in section:
            parts.append(f"{section['also_text']} {', '.join(f'`{key}`' for key in section['also'])}.")
    return "\n\n".join(filter(None, parts)) + "\n"


def _row(key: str, field: FieldInfo, entry: str | dict[str, str]) -> str:
    entry = {"meaning": entry} if isinstance(entry, str) else entry
    try:
        kind = entry.get("type") or _type_name(field.annotation, field.metadata)
    except KeyError:
        raise ValueError(f"Give `{key}` a `type` in docs/keys.toml: its class does not say.") from None
    name = " of ".join(f"`{part}`" for part in reversed(key.split(".")))
    return f"| {name} | {kind} | {_default(field)} | {entry['meaning']} |"


def _type_name(kind: Any, metadata: list[Any]) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is NoneType:
        return ""
    if origin is Annotated:
        return _type_name(arguments[0], [*arguments[1:], *metadata])
    if origin in (Union, UnionType):
        return " or ".join(filter(None, (_type_name(each, metadata) for each in arguments)))
    if origin is Literal:
        return " or ".join(f"`{json.dumps(value)}`" for value in arguments)
    if origin in (list, tuple):
        return "list"
    if inspect.isclass(kind) and issubclass(kind, Settings):
        return "table"
    return _TYPE_NAMES[origin or kind] + _bounds(metadata)


def _bounds(metadata: list[Any]) -> str:
    """Of two bounds on one side the later holds. Those that only keep a number in its word are left out."""
    rules = [rule for item in metadata for rule in (item.metadata if isinstance(item, FieldInfo) else [item])]
    bounds = {name: getattr(rule, name) for rule in rules for name in _BOUNDS if hasattr(rule, name)}
    shown = (f"{sign} {bounds[name]:,g}" for name, sign in _BOUNDS.items() if bounds.get(name, 2**32) < 2**32)
    return f" {' and '.join(shown)}".rstrip()


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None or isinstance(value, Settings) or value in ((), [], {}):
        return ""
    return f"`{json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)}`"


def python_page() -> str:
    parts = [
        _notice("the signatures and docstrings in secagg_fl/"),
        "# Python API",
        "These names are public, after `import secagg_fl as fl`. Everything else in the package may change.\n"
        "Arguments that are named like a key of job.toml or worker.toml are explained in [Keys](keys.md),\n"
        "and what a trainer or scorer gets in [A site's own code](site-code.md). With `progress=False`,\n"
        "a job prints only warnings.",
    ]
    for path, prefix in PUBLIC_MODULES.items():
        module = import_module(path) if find_spec(path) else None
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            if inspect.isclass(value) or inspect.isfunction(value):
                parts += _describe(f"{prefix}.{name}", value)
            elif not inspect.ismodule(value):
                parts += [f"## `{prefix}.{name}`", f"A `{type(value).__name__}`."]
    return "\n\n".join(filter(None, parts)) + "\n"


def _describe(name: str, value: Any) -> list[str]:
    """Read from the source text, which is the same in every Python version and names no private module."""
    source = textwrap.dedent(inspect.getsource(value))
    node = ast.parse(source).body[0]
    if not isinstance(node, ast.ClassDef):
        return [f"## `{name}`", _code(_signature(name, node)), _docstring(node)]
    methods = {n.name: n for n in node.body if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)}
    bases = ", ".join(map(ast.unparse, node.bases))
    lines = [f"class {name}({bases})" if bases else f"class {name}"]
    if "__init__" in methods:
        lines = [_signature(name, methods["__init__"]).removesuffix(" -> None")]
    lines += [_attribute(n, source) for n in node.body if isinstance(n, ast.AnnAssign)]
    parts = [f"## `{name}`", _code("\n".join(filter(None, lines))), _docstring(node)]
    for method in methods.values():
        if not method.name.startswith("_") and (label := f"{node.name}.{method.name}") not in _NOT_PUBLIC:
            parts += [f"### `{label}`", _code(_signature(label, method)), _docstring(method)]
    return parts


def _signature(name: str, node: Any) -> str:
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    if any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list):
        return name + returns.replace(" ->", ":")
    given = node.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    pairs = zip(positional, defaults, strict=True)
    arguments = [_argument(*pair) for pair in pairs if pair[0].arg not in ("self", "cls")]
    if given.vararg or given.kwonlyargs:
        arguments.append(f"*{_argument(given.vararg)}" if given.vararg else "*")
    arguments += map(_argument, given.kwonlyargs, given.kw_defaults)
    if given.kwarg:
        arguments.append(f"**{_argument(given.kwarg)}")
    start = f"async {name}(" if isinstance(node, ast.AsyncFunctionDef) else f"{name}("
    if len(line := f"{start}{', '.join(arguments)}){returns}") <= _LINE_LENGTH:
        return line
    return "\n".join([start, *(f"    {argument}," for argument in arguments), f"){returns}"])


def _argument(argument: ast.arg, default: ast.expr | None = None) -> str:
    return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")


def _attribute(node: ast.AnnAssign, source: str) -> str:
    name, kind = ast.unparse(node.target), ast.unparse(_WithoutChecks().visit(node.annotation))
    if name.startswith("_"):
        return "    # by keyword only:" if kind.endswith("KW_ONLY") else ""
    default = f" = {ast.unparse(node.value)}" if node.value else ""
    if default.startswith(" = field("):
        default = " = {}" if "factory=dict" in default else " = []" if "factory=list" in default else ""
        default = default or " = None" * ("default=None" in ast.unparse(node))
    comment = re.search(r"  # (?!noqa|type:).*", source.splitlines()[(node.end_lineno or 1) - 1])
    return f"    {name}: {kind}{default}{comment[0] if comment else ''}"


class _WithoutChecks(ast.NodeTransformer):
    """Turns `Annotated[T, ...]`, and the source's own names for such types, into `T`."""

    def visit_Name(self, node: Any) -> Any:
        return ast.Name(_CHECKED_TYPES.get(node.id, node.id))

    def visit_Subscript(self, node: Any) -> Any:
        self.generic_visit(node)
        return node.slice.elts[0] if ast.unparse(node.value) == "Annotated" else node


def _docstring(node: Any) -> str:
    return ast.get_docstring(node) or ""


def _code(text: str) -> str:
    return f"```text\n{text}\n```"


def _notice(source: str) -> str:
    return f"<!-- Written by docs/generate.py from {source}. Do not edit it. -->"


PAGES = {"reference/keys.md": keys_page, "reference/python.md": python_page}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (DOCS / page).write_text(make(), encoding="utf-8", newline="\n")
