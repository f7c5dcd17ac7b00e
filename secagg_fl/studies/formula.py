"""A model formula, parsed into plain data. Formula libraries evaluate Python, so none is used."""

import re
from collections.abc import Sequence
from typing import Annotated, NamedTuple, NoReturn

from pydantic import Field

from secagg_fl.data.names import column_name, quoted
from secagg_fl.errors import SetupError
from secagg_fl.settings import Name
from secagg_fl.transport.document import Document

MAX_TERMS = 200  # also the most coefficients, whose information matrix must fit in one sum
_MAX_ORDER = 4
_MARKED = re.compile(r"\bC\s*\(\s*(?:`([^`]+)`|([\w.]+))")
_TOKEN = re.compile(r"""`[^`]+`|'[^']*'|"[^"]*"|-?\d[\w.]*|\w[\w.]*|\S""")


class Variable(Document):
    """A column, as the study spells it. Text is always categorical, and numbers are with `C(...)`."""

    name: Name
    categorical: bool = False
    reference: Name | None = None

    @property
    def column(self) -> str:
        return column_name(self.name)

    def __str__(self) -> str:
        return f"C({self.name})" if self.categorical else self.name


Term = Annotated[tuple[Variable, ...], Field(min_length=1, max_length=_MAX_ORDER)]
Terms = Annotated[tuple[Term, ...], Field(max_length=MAX_TERMS)]


class Formula(NamedTuple):
    """`outcome ~ terms + offset(...)`."""

    outcome: str | None
    terms: tuple[Term, ...]
    offset: str | None
    log_offset: bool


def parse_formula(text: str, others: Sequence[str] = ()) -> Formula:
    """A dot stands for `others`, less the outcome and the offset."""
    return _Parser(text, others).formula()


def parse_variable(text: str) -> Variable:
    """A column's name as it is, or C(name)."""
    found = re.fullmatch(r"C\(`?(.+?)`?\)", text.strip())
    return Variable.checked({"name": found[1] if found else text, "categorical": bool(found)})


def spoken(terms: Sequence[Term]) -> str:
    return " + ".join(":".join(map(str, term)) for term in terms) or "1"


class _Parser:
    def __init__(self, text: str, others: Sequence[str]) -> None:
        self._text, self._others = text, others
        self._tokens: list[str] = _TOKEN.findall(text)[::-1]
        self._offset: tuple[str | None, bool] = None, False
        self._variables: dict[str, Variable] = {}

    def formula(self) -> Formula:
        outcome = None
        if self._tokens.count("(") > MAX_TERMS:
            self._fail("it has too many brackets")
        if "~" in self._tokens:
            outcome = self._name()
            self._expect("~")
        terms = self._sum()
        if self._tokens:
            self._fail(f"{quoted(self._tokens[-1])} is out of place")
        apart = {column_name(name) for name in (outcome, self._offset[0]) if name}
        if "." in _TOKEN.findall(self._text):
            terms = [term for term in terms if apart.isdisjoint(_key(term))]
        if outcome and any(column_name(outcome) in _key(term) for term in terms):
            self._fail("its outcome is also a term")
        return Formula(outcome, tuple(sorted(terms, key=len)), *self._offset)

    def _sum(self) -> list[Term]:
        terms = self._distinct(self._product())
        while (sign := self._take("+", "-")) is not None:
            more = self._product()
            if sign == "-" and not more:
                self._fail("only a column or an interaction can be taken away")
            gone = {_key(term) for term in more} if sign == "-" else set()
            terms = self._distinct([term for term in terms + more if _key(term) not in gone])
        return terms

    def _product(self) -> list[Term]:
        terms = self._interaction()
        while self._take("*"):
            more = self._interaction()
            terms = self._distinct(terms + more + [a + b for a in terms for b in more])
        return terms

    def _interaction(self) -> list[Term]:
        terms = self._atom()
        while self._take(":"):
            more = self._atom()
            if not (terms and more):
                self._fail("an interaction needs a column on each side")
            terms = self._distinct([a + b for a in terms for b in more])
        return terms

    def _atom(self) -> list[Term]:
        if self._take("0", "-1"):
            self._fail("a model always has its intercept")
        if self._take("1"):
            return []
        if self._take("."):
            marked = {
                column_name(a or b) for a, b in _MARKED.findall(self._text)
            }  # these stand by themselves
            return self._distinct([(Variable(name=name),) for name in self._others if name not in marked])
        if self._take("("):
            terms = self._sum()
        else:
            name = self._name()
            if not self._take("("):
                return [(Variable.checked({"name": name}),)]
            terms = self._call(name)
        self._expect(")")
        return terms

    def _call(self, function: str) -> list[Term]:
        if function == "C":
            name, reference = self._name(), None
            if self._take(","):
                self._expect("ref")
                self._expect("=")
                reference = self._tokens.pop().strip("'\"") if self._tokens else None
            return [(Variable.checked({"name": name, "categorical": True, "reference": reference}),)]
        if function != "offset":
            self._fail(f"{quoted(function)} is not C or offset; make other columns with `derive`")
        if self._offset[0]:
            self._fail("it has two offsets")
        name = self._name()
        if is_log := name == "log" and bool(self._take("(")):
            name = self._name()
            self._expect(")")
        self._offset = name, is_log
        return []

    def _distinct(self, terms: list[Term]) -> list[Term]:
        found: dict[frozenset[str], Term] = {}
        for term in terms:
            for v in term:
                first = self._variables.setdefault(v.column, v)
                if (first.categorical, first.reference) != (v.categorical, v.reference):
                    self._fail("a column is written in two ways; write each alike in every term")
            found.setdefault(_key(term), tuple(dict.fromkeys(self._variables[v.column] for v in term)))
        if len(found) > MAX_TERMS or any(len(term) > _MAX_ORDER for term in found.values()):
            self._fail(f"it has over {MAX_TERMS} terms, or an interaction of over {_MAX_ORDER} columns")
        return list(found.values())

    def _name(self) -> str:
        if not (self._tokens and re.fullmatch(r"`.+`|[^\W\d][\w.]*", self._tokens[-1])):
            where = f"at {quoted(self._tokens[-1])}" if self._tokens else "at its end"
            self._fail(f"a column is expected {where}; put an unusual name in `backticks`")
        return self._tokens.pop().strip("`")

    def _take(self, *tokens: str) -> str | None:
        return self._tokens.pop() if self._tokens and self._tokens[-1] in tokens else None

    def _expect(self, token: str) -> None:
        if not self._take(token):
            self._fail(f'"{token}" is missing')

    def _fail(self, why: str) -> NoReturn:
        raise SetupError(f"cannot read the formula {quoted(self._text)}: {why}")


def _key(term: Term) -> frozenset[str]:
    return frozenset(variable.column for variable in term)
