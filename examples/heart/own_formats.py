"""Saves each hospital's patients again as it might keep them, and lists that as the dataset `records`."""

import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import pandas as pd

HOSPITALS = Path(__file__).parent / "hospitals"


def as_csv(table, folder):
    table = table.assign(sex=table.sex.map({1: "M", 0: "F"}), age=table.age * 12)
    names = {"age": "Age (months)", "sex": "Gender", "chol": "Cholesterol", "num": "Diagnosis"}
    table.rename(columns=names).to_csv(folder / "export.csv", index=False)


def as_workbook(table, folder):
    table = table.assign(sex=table.sex.map({1: "férfi", 0: "nő"}), oldpeak=(table.oldpeak * 10).round())
    names = {"age": "Életkor", "sex": "Nem", "oldpeak": "ST (0,1 mm)", "num": "Diagnózis"}
    table.rename(columns=names).to_excel(folder / "betegek.xlsx", index=False)


def as_stata(table, folder):
    table = table.assign(sex=pd.Categorical(table.sex.map({1: "Mann", 0: "Frau"})))
    names = {"age": "alter", "sex": "geschlecht", "thalach": "maxpuls", "num": "befund"}
    table.rename(columns=names).to_stata(folder / "patienten.dta", write_index=False, version=118)


def as_database(table, folder):
    table = table.assign(sex=table.sex.map({1: 1, 0: 2}), mrn=[f"VA-{n:05}" for n in range(len(table))])
    with closing(sqlite3.connect(folder / "clinic.db")) as database:
        names = {"age": "age_years", "sex": "sex_code", "num": "vessels"}
        table.rename(columns=names).to_sql("visits", database, index=False, if_exists="replace")


WRITERS = {"cleveland": as_csv, "hungary": as_workbook, "switzerland": as_stata, "long-beach": as_database}


def add_own_formats(root):
    for name, write in WRITERS.items():
        clean, own = (
            (HOSPITALS / name / file).read_text("utf-8") for file in ("worker.toml", "records.toml")
        )
        keys = tomllib.loads(clean)["datasets"]["heart"]
        write(pd.read_csv(root / name / keys["train"], names=keys["columns"], na_values="?"), root / name)
        (root / name / "worker.toml").write_text(f"{clean}\n{own}", encoding="utf-8")
