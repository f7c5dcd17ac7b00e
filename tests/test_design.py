"""What keeps the source readable, and the public API typed."""

import ast
import re
from collections import Counter
from pathlib import Path

import secagg_fl
from secagg_fl.coordinator.settings import FitKeys, FitSettings
from secagg_fl.simulation.settings import SimulateKeys, SimulationOptions

PACKAGE = Path(secagg_fl.__file__).parent
SOURCES = {file.relative_to(PACKAGE).as_posix(): file.read_text("utf-8") for file in PACKAGE.rglob("*.py")}
CLASSES = [
    (file, node)
    for file, text in SOURCES.items()
    for node in ast.parse(text).body
    if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
]


def test_every_public_class_has_a_docstring_and_a_name_of_its_own():
    assert [f"{file}: {node.name}" for file, node in CLASSES if not ast.get_docstring(node)] == []
    assert [name for name, count in Counter(node.name for _, node in CLASSES).items() if count > 1] == []


def test_no_method_is_named_outside_the_strategies_and_the_settings():
    methods = re.compile(r"scaffold|fedprox|proximal|fedopt|fedadam|fednova|yogi|amplif|wait_for_all", re.I)
    naming = {file for file, text in SOURCES.items() if methods.search(text)}
    assert {file for file in naming if not file.startswith("strategies/")} == {
        "coordinator/settings.py",
        "model/config.py",
        "model/conflicts.py",
    }


def test_every_key_of_fit_and_simulate_is_typed():
    assert FitKeys.__annotations__.keys() == FitSettings.model_fields.keys() - {"dataset", "rounds"}
    simulated = {*FitSettings.model_fields, *SimulationOptions.model_fields}
    assert SimulateKeys.__annotations__.keys() == simulated - {"rounds"}
