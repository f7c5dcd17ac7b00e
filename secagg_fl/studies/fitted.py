"""A fitted glm or cox as a file, and its predictions for new rows."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator
from scipy import special

from secagg_fl.data.datasets import Splits
from secagg_fl.data.inputs import as_mistake, labels_of_rows, read_new_rows
from secagg_fl.data.names import code_of, column_name
from secagg_fl.data.preprocessing import Feature, Preprocessing
from secagg_fl.data.schema import Finite, Names
from secagg_fl.data.selection import Selection
from secagg_fl.data.tables.columns import Array, Rows
from secagg_fl.errors import SetupError
from secagg_fl.files import read_text
from secagg_fl.settings import blaming
from secagg_fl.studies.base import Findings, StudyView
from secagg_fl.studies.cox import Cox
from secagg_fl.studies.design import design_columns, design_matrix, values_of
from secagg_fl.studies.glm import Glm
from secagg_fl.studies.study import ListedCategories
from secagg_fl.text import listed
from secagg_fl.transport.document import Document

SUFFIX = ".model.json"


class FittedModel(Document):
    """NAME.model.json."""

    format: Literal[1] = 1
    analysis: Annotated[Glm | Cox, Field(discriminator="kind")]
    selection: Selection
    dates: Names
    categories: tuple[ListedCategories, ...]
    estimates: dict[str, Finite]

    @model_validator(mode="after")
    def _has_every_term(self) -> Self:
        names = {*design_columns(self.analysis.terms, self._levels), *["Intercept"] * self._is_glm}
        if names != self.estimates.keys():
            raise ValueError("`estimates` are not those of its terms")
        return self

    @property
    def _levels(self) -> dict[str, tuple[str, ...]]:
        return {entry.column: entry.levels for entry in self.categories}

    @property
    def _is_glm(self) -> bool:
        return isinstance(self.analysis, Glm)

    @classmethod
    def of(cls, analysis: Glm | Cox, found: Findings, selection: Selection, dates: tuple[str, ...]) -> Self:
        categories = tuple(ListedCategories(column=c, levels=each) for c, each in found["levels"].items())
        estimates = {name: term["estimate"] for name, term in found["terms"].items()}
        return cls(
            analysis=analysis, selection=selection, dates=dates, categories=categories, estimates=estimates
        )

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """In that file, or the only one in a study's folder. None if it is neither."""
        if (path / "study.json").is_file() and not any(path.glob("*.safetensors")):
            if len(files := sorted(path.glob(f"*{SUFFIX}"))) != 1:
                raise SetupError(f"name one of the fitted models in {path}: {listed(f.name for f in files)}")
            path = files[0]
        if not path.name.endswith(SUFFIX):
            return None
        with blaming(path):
            try:
                return cls.from_plain(json.loads(read_text(path)))
            except (json.JSONDecodeError, RecursionError):
                raise SetupError("it is not JSON. Run the study again.") from None

    def predict(
        self, file: Path, keys: Mapping[str, Any], warn: Callable[[str], object]
    ) -> tuple[Mapping[str, Any], dict[str, Array]]:
        """What tells the rows apart, and the columns of predictions. Those of an incomplete row are NaN."""
        analysis, levels = self.analysis, self._levels
        offset = [column_name(analysis.offset)] if isinstance(analysis, Glm) and analysis.offset else []
        if not (names := dict.fromkeys([*(v.column for v in analysis.predictors), *offset])):
            raise SetupError("this model has only its intercept, so it predicts the same for every row.")
        codes = {name: tuple(map(code_of, those)) for name, those in levels.items()}
        features = tuple(Feature(name=name, categories=codes.get(name)) for name in names)
        dates = tuple(self.selection.sources(names).intersection(self.dates))
        table = Preprocessing(
            kind="table", features=features, dates=dates, selection=self.selection.to_plain()
        )
        keys = {**keys, "label": None} | ({"query": read_text(file)} if keys.get("url") else {})
        with as_mistake():
            rows = read_new_rows(table, None if keys.get("url") else file, keys, warn, labelled=False)
        assert isinstance(rows, Rows)
        view = StudyView(Splits(rows, None), False, 0, 0, {})
        marked = [v.model_copy(update={"categorical": v.column in levels}) for v in analysis.predictors]
        values, columns = values_of(view, marked, levels), design_columns(analysis.terms, levels)
        with np.errstate(all="ignore"):
            eta = np.array([self.estimates[name] for name in columns]) @ design_matrix(
                columns, values, len(rows)
            )
            if isinstance(analysis, Glm):
                eta += self.estimates["Intercept"]
                eta += analysis.offsets(view.numbers(offset[0])[None]) if offset else 0
            eta[np.any([~np.isfinite(each) for each in (eta, *values.values())], axis=0)] = np.nan
            for note in rows.notes:
                warn(note)
            if (is_blank := np.isnan(eta)).any():
                warn(f"{rows.places(is_blank)}: a value is missing or unknown, so there is no prediction")
            return labels_of_rows(rows, rows.unit), {"linear_predictor": eta, **self._on_its_scale(eta)}

    def _on_its_scale(self, eta: Array) -> dict[str, Array]:
        if isinstance(self.analysis, Cox):
            return {"relative_hazard": np.exp(eta)}
        if self.analysis.family == "binomial":
            return {"probability_1": special.expit(eta)}
        return {"prediction": np.exp(eta) if self.analysis.family == "poisson" else eta}
