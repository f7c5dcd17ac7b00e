"""The small language of `where` and `derive`: from text to plain data, its types, and back to words.

Python's parser reads the text at the host that wrote it. Nothing is evaluated as Python, and a site is sent
only tuples such as (">=", ("column", "age"), ("number", 40.0)).
"""

import ast
import datetime
import math
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, Literal

from secagg_fl.data.names import column_name, key_of, quoted

Expression = tuple[Any, ...]
Type = Literal["number", "text", "date", "condition"]

LONGEST_TEXT, MOST_PARTS, DEEPEST = 10_000, 2_000, 40
_TOO_LARGE = f"is too large: it may have {MOST_PARTS} parts, {DEEPEST} deep. Use `in`, or several of `derive`"
_EPOCH = datetime.date(1970, 1, 1)

ARITHMETIC = {"+": "plus", "-": "minus", "*": "times", "/": "divided by", "**": "to the power of"}
COMPARISONS = {
    **{"==": "is", "!=": "is not", "<": "is below", "<=": "is at most", ">": "is above", ">=": "is at least"}
}
_SIGNS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.And: "and", ast.Or: "or"},
    **{ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
}
_FUNCTIONS = "missing(x), log(x), bands(x, [40, 65]), days(start, end) and date('2020-01-31')"
_HINTS = {
    r"[\u2018\u2019\u201c\u201d]": "Use 'straight' quotes",
    r"(?<![=!<>])=(?!=)": "Compare with ==",
    r"&|\||\b(AND|OR|NOT|IN)\b": "Write and, or, not and in, in small letters",
    r"\^": "Write a power as **",
    r"\bis\b|\b(None|NULL|NA)\b": "Test for a missing value with missing(x)",
}


def parse(text: str) -> Expression:
    """Raises ValueError, whose text reads on from the name of the key."""
    if len(text) > LONGEST_TEXT:
        raise ValueError(_TOO_LARGE)
    names: dict[str, str] = {}

    def plain_name(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        names[stand_in := f"_quoted{len(names)}_"] = found[1]
        return f" {stand_in} "

    source = re.sub(r"""'[^']*'|"[^"]*"|`([^`]*)`""", plain_name, " ".join(text.split())).strip()
    unquoted = re.sub(r"""'[^']*'|"[^"]*\"""", "''", source)
    try:
        if "#" in unquoted or "\\" in source:  # Python would drop the rest, or change the text
            raise SyntaxError
        return checked(_plain(ast.parse(source, mode="eval").body, names))
    except (RecursionError, MemoryError):
        raise ValueError(_TOO_LARGE) from None
    except SyntaxError:
        usual = (
            f"It may use + - * / **, comparisons, and, or, not, in, {_FUNCTIONS}. Put an odd name in `ticks`"
        )
        hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, unquoted)), usual)
        raise ValueError(f"cannot be read: {quoted(text)}. {hint}") from None


def _plain(node: ast.expr, names: Mapping[str, str]) -> Expression:
    def each(*nodes: ast.expr) -> list[Expression]:
        return [_plain(part, names) for part in nodes]

    match node:
        case ast.Name(name):
            return ("column", column_name(names.get(name, name)))
        case ast.Constant(bool(value)):
            return ("text", str(value).lower())  # as a table's cell holds it
        case ast.Constant(str(value)):
            return ("text", value)
        case ast.Constant(int(value) | float(value)):
            return ("number", float(value) if abs(value) < 1e300 else math.inf)
        case ast.UnaryOp(ast.USub(), operand):
            (inner,) = each(operand)
            return ("number", -inner[1]) if inner[0] == "number" else ("-", ("number", 0.0), inner)
        case ast.UnaryOp(ast.Not(), operand):
            return ("not", *each(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
            return (_SIGNS[type(sign)], *each(left, right))
        case ast.BoolOp(sign, parts):
            return (_SIGNS[type(sign)], *each(*parts))
        case ast.Compare(left, [ast.In() | ast.NotIn() as sign], [ast.List(options) | ast.Tuple(options)]):
            among = ("in", *each(left, *options))
            return among if isinstance(sign, ast.In) else ("not", among)
        case ast.Compare(left, signs, others) if all(type(sign) in _SIGNS for sign in signs):
            pairs = zip(signs, pairwise(each(left, *others)), strict=True)
            first, *more = ((_SIGNS[type(sign)], *pair) for sign, pair in pairs)
            return ("and", first, *more) if more else first
        case ast.Call(ast.Name("bands"), [value, ast.List(edges) | ast.Tuple(edges)], []):
            return ("bands", *each(value, *edges))
        case ast.Call(ast.Name("date"), [ast.Constant(str(day))], []):
            return ("date", day)
        case ast.Call(ast.Name("missing" | "log" as name), [value], []):
            return (name, *each(value))
        case ast.Call(ast.Name("days"), [start, end], []):
            return ("days", *each(start, end))
    raise SyntaxError


def checked(received: object) -> Expression:
    """Any data, as an expression within the limits. Raises ValueError."""
    budget = MOST_PARTS

    def check(part: object, depth: int) -> Expression:
        nonlocal budget
        if (budget := budget - 1) < 0 or depth > DEEPEST:
            raise ValueError(_TOO_LARGE)
        match part:
            case ["column" | "text" as tag, str(text)] if 0 < len(text) <= 200:
                return (tag, text)
            case ["number", int(number) | float(number)] if abs(number) < 1e300:
                return ("number", float(number))
            case ["date", str(day)]:
                day_of(day)
                return ("date", day)
            case [str(sign), *given] if _takes(sign, len(given)):
                first, *others = (check(each, depth + 1) for each in given)
                if sign == "in" and {other[0] for other in others} not in ({"number"}, {"text"}):
                    raise ValueError("needs a list of only numbers or only text after `in`")
                if sign == "bands" and not (
                    all(o[0] == "number" for o in others) and others == sorted({*others})
                ):
                    raise ValueError("needs rising numbers in `bands`")
                return (sign, first, *others)
        raise ValueError("has an empty or overlong text or list, or a number that is too large")

    return check(received, 0)


def _takes(sign: str, count: int) -> bool:
    if sign in ("and", "or", "in", "bands"):
        return count > 1
    return (
        count == 1
        if sign in ("not", "missing", "log")
        else count == 2 and sign in (*ARITHMETIC, *COMPARISONS, "days")
    )


def day_of(text: str) -> int:
    try:
        return (datetime.date.fromisoformat(text) - _EPOCH).days
    except ValueError:
        raise ValueError(f"has the date {quoted(text)}. Write it as date('2020-01-31')") from None


def columns_in(expression: Expression) -> Iterator[str]:
    if expression[0] == "column":
        yield expression[1]
    for part in expression[1:]:
        yield from columns_in(part) if isinstance(part, tuple) else ()


class Types:
    """Checks expressions, and notes what each column must be for them to make sense."""

    def __init__(self, dates: tuple[str, ...] = ()) -> None:
        self.needed: dict[str, Type] = {}  # of the table's own columns
        self._known: dict[str, Type | None] = dict.fromkeys(dates, "date")
        self._copies: dict[str, Expression] = {}

    def define(self, name: str, expression: Expression) -> Type | None:
        """Raises ValueError, as `require` does. None is a copy of a column of any kind."""
        self._known[name] = found = self.of(expression)
        self._copies[name] = self._copies.get(expression[1], expression) if found is None else ()
        return found

    def require(self, expression: Expression, wanted: Type) -> None:
        found = self.of(expression)
        if found is None and wanted in ("number", "text"):
            name = (self._copies.get(expression[1]) or expression)[1]
            found = self.needed.setdefault(name, wanted)
        if found != wanted and (found, wanted) != ("condition", "number"):
            is_what = f"is {_A[found]}" if found else f"is no {wanted}"
            fix = _fix(expression, found, wanted)
            raise ValueError(f"needs {_A[wanted]}, but {in_words(expression)} {is_what}{fix}")

    def of(self, expression: Expression) -> Type | None:
        sign, *parts = expression
        if sign in ("column", "number", "text", "date"):
            return self._known.get(parts[0]) if sign == "column" else sign
        wanted: Type | None
        if sign in (*COMPARISONS, "in"):
            found = next(filter(None, map(self.of, parts)), None)
            is_ordered = sign not in ("==", "!=", "in")
            wanted = "number" if found == "condition" or (is_ordered and found != "date") else found
        else:
            wanted = _TAKES.get(sign, "number")
        for part in parts:
            self.require(part, wanted) if wanted else self.of(part)
        return (
            "text" if sign == "bands" else "number" if sign in (*ARITHMETIC, "log", "days") else "condition"
        )


_TAKES: dict[str, Type | None] = {
    **{"and": "condition", "or": "condition", "not": "condition", "days": "date", "missing": None}
}


_A = {"number": "a number", "text": "text", "date": "a date", "condition": "a condition"}


def _fix(expression: Expression, found: Type | None, wanted: Type) -> str:
    if wanted == "date":
        is_column = expression[0] == "column"
        return ". Its sites must list it in `dates`" if is_column else ". Write a date as date('2020-01-31')"
    if wanted == "condition":
        return ". Compare it, as in x == 1"
    return ". For the time between two dates, use days(start, end)" if found == "date" else ""


def band_names(expression: Expression) -> list[str]:
    edges = [key_of(edge[1]) for edge in expression[2:]]
    return [f"under {edges[0]}", *(f"{a} to under {b}" for a, b in pairwise(edges)), f"{edges[-1]} or more"]


def in_words(expression: Expression, is_inner: bool = False) -> str:
    """For whoever approves it. Names and text are whole, and cannot pass for anything else."""
    sign, *parts = expression
    if sign in ("column", "text"):
        mark = "`" if sign == "column" else '"'
        return (
            mark
            + "".join(c if c.isprintable() and c not in '`"\\' else ascii(f"{ord(c):#x}") for c in parts[0])
            + mark
        )
    if sign in ("number", "date"):
        return key_of(parts[0]) if sign == "number" else str(_EPOCH + datetime.timedelta(day_of(parts[0])))
    is_joined = sign in ("and", "or")
    words = [in_words(part, not is_joined or part[0] in ("and", "or")) for part in parts]
    if is_joined or sign in ARITHMETIC or sign in COMPARISONS:
        text = f" {(ARITHMETIC | COMPARISONS).get(sign, sign)} ".join(words)
    elif sign == "in":
        text = f"{words[0]} is one of {', '.join(words[1:])}"
    elif sign == "bands":
        text = f"{words[0]} in the bands {', '.join(band_names(expression))}"
    else:
        forms = {"not": "not {}", "missing": "{} is missing", "log": "the logarithm of {}"}
        text = forms.get(sign, "the days from {} to {}").format(*words)
    return f"({text})" if is_inner else text
