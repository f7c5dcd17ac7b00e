"""A study over real links: its approval, its fixed sites, its cap, its audit lines and its files."""

import asyncio
import csv
import json
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from click.testing import CliRunner
from pytest import approx

import secagg_fl as fl
from secagg_fl.cli import main
from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.coordinator.study.settings import StudyKeys, StudySettings
from secagg_fl.coordinator.study.sites import FixedSites
from secagg_fl.data.datasets import load
from secagg_fl.studies.base import ContentStep
from secagg_fl.studies.design import DesignStep
from secagg_fl.studies.glm import GlmStep
from secagg_fl.studies.study import StudyTask
from secagg_fl.tasks.request import TaskKind
from secagg_fl.worker.approvals import Approvals
from tests.federation import HUB
from tests.studies.pooled import patients, sources, views_of

FRAME = patients()
FOUR = FRAME.assign(site=np.arange(len(FRAME)) % 4)
RISK = {"risk": {"kind": "glm", "family": "binomial", "formula": "ill ~ age + arm"}}
ANY = {"policy": {"studies": "any"}}


async def study(federation, analyses=RISK, addresses=None, **keys):
    async with fl.Coordinator(federation.root / HUB, workers=addresses or federation.addresses) as opened:
        return await opened.study(analyses, dataset="d", **{"rejoin_timeout": 0, **keys})


def audit(root, site, event):
    entries = map(json.loads, (root / site / "audit.jsonl").read_text().splitlines())
    return [entry for entry in entries if entry["event"] == event]


def approve_all(root, names):
    for approvals in (Approvals(root / name) for name in names):
        (request,) = approvals.pending()
        text = request.read_text()
        approvals.approve(request.stem)
    return text


async def command(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, main, [*map(str, arguments)])


async def test_one_approval_covers_a_study_and_nothing_else(federation, tmp_path):
    await federation.start(sources(FRAME, tmp_path))
    keys = {"where": "age >= 40", "derive": {"decades": "age / 10"}, "purpose": "Risk by age"}
    analyses = {
        "risk": {"kind": "glm", "family": "binomial", "formula": "ill ~ decades + arm"},
        "baseline": {"kind": "table1", "columns": ["sex"]},
    }
    with pytest.raises(fl.JobError, match="not approved yet"):
        await study(federation, analyses, **keys)
    assert audit(tmp_path, "a", "sum") == audit(tmp_path, "a", "release") == []
    running = asyncio.create_task(
        study(federation, analyses, rejoin_timeout=30, out=tmp_path / "out", **keys)
    )
    await asyncio.sleep(0.3)
    request = approve_all(tmp_path, "abc")
    for words in ("Risk by age", "40", "logistic regression of ill on decades + arm", "every sum: a, b, c"):
        assert words in request
    found = await running
    fit = smf.logit("ill ~ decades + arm", FRAME[FRAME.age >= 40].assign(decades=FRAME.age / 10)).fit(disp=0)
    assert {name: term["estimate"] for name, term in found["risk"]["terms"].items()} == approx(
        dict(fit.params)
    )
    flow = pd.read_csv(tmp_path / "out/study.rows.csv").iloc[0].tolist()
    assert flow == ["risk", (FRAME.age < 40).sum(), fit.nobs, 0, fit.nobs]

    releases = audit(tmp_path, "a", "release")
    assert len(releases) == len(audit(tmp_path, "a", "sum"))
    assert "logistic regression of ill on decades + arm" in releases[4]["words"]
    assert "log-likelihood" in releases[4]["words"] and len(releases[4]["parameters"]["coefficients"]) == 4
    for changes in ({"where": "age >= 50"}, {"split": "train"}, {"categories": {"arm": ["a", "b"]}}):
        with pytest.raises(fl.JobError, match="not approved yet"):
            await study(federation, analyses, **keys | changes)
    with pytest.raises(fl.JobError, match="approve this study"):
        await federation.fit(fl.ModelConfig(model="linear"), rejoin_timeout=0, **keys)


async def test_the_steps_are_capped_across_links_and_a_repeat_is_free(federation, tmp_path, monkeypatch):
    await federation.start(sources(FRAME, tmp_path), policy={"studies": "any", "max_study_steps": 10})
    assert await study(federation) == await study(federation)
    at = GlmStep.at
    monkeypatch.setattr(GlmStep, "at", lambda analysis, design, point: at(analysis, design, point + 1e-12))
    with pytest.raises(fl.JobError, match=r"used up its \[policy\] max_study_steps"):
        await study(federation)
    assert max(entry["step"] for entry in audit(tmp_path, "a", "release")) == 10


async def test_a_site_enters_no_sum_of_other_sites_than_the_studys(federation, tmp_path, monkeypatch):
    await federation.start(sources(FOUR, tmp_path), **ANY)

    async def without_one(self, study, step):
        results = await self._federation.run(self._spec(StudyTask.of(study, step)), self._sites[:3])
        await results.sum_fields()

    monkeypatch.setattr(FixedSites, "ask", without_one)
    with pytest.raises(Exception, match="too few sites") as caught:
        await study(federation)
    assert {why.code.name for why in caught.value.failures.values()} == {"OTHER_SITES"}
    assert audit(tmp_path, "a", "sum") == []


@pytest.mark.parametrize("returns", [False, True])
async def test_a_study_waits_for_a_site_that_leaves(federation, tmp_path, monkeypatch, returns):
    datasets = sources(FOUR, tmp_path)
    await federation.start(datasets, **ANY)
    ask, address, steps = FixedSites.ask, federation.workers["d"].address, []

    async def leaving(self, study, step):
        steps.append(step)
        if len(steps) == 5:
            await federation.stop("d")
            if returns:
                await federation.add("d", datasets["d"], listen=address, **ANY)
        return await ask(self, study, step)

    monkeypatch.setattr(FixedSites, "ask", leaving)
    if returns:
        assert (await study(federation, rejoin_timeout=30))["risk"]["rows"] == 600
    else:
        with pytest.raises(fl.JobError, match="never goes on without one of its sites\n  d: "):
            await study(federation, rejoin_timeout=0.3)
    assert {tuple(entry["sites"]) for entry in audit(tmp_path, "a", "sum")} == {("a", "b", "c", "d")}


@pytest.mark.parametrize(
    ("policy", "dataset", "why"),
    [
        ({"studies": "none"}, {}, 'studies = "none"'),
        ({"statistics": False}, {}, "statistics = false"),
        ({}, {"budget": {"epsilon": 1.0}}, "has a privacy budget"),
    ],
)
async def test_a_site_declines_and_the_others_can_be_named(federation, tmp_path, policy, dataset, why):
    datasets = sources(FOUR, tmp_path)
    await federation.start(datasets, **ANY)
    await federation.stop("d")
    await federation.add("d", datasets["d"] | dataset, policy={"studies": "any", **policy})
    with pytest.raises(fl.JobError, match=f"name them in `sites`\n  d: .*{why}"):
        await study(federation)
    assert (await study(federation, sites=["a", "b", "c"]))["risk"]["rows"] == 450


async def test_an_older_site_is_told_to_upgrade(federation, tmp_path, monkeypatch):
    await federation.start(sources(FRAME, tmp_path), **ANY)
    monkeypatch.setattr(RemoteSite, "supports", lambda site, kind: (site.name, kind) != ("b", TaskKind.STUDY))
    with pytest.raises(fl.JobError, match="b: its secagg-fl is too old for a study; upgrade it"):
        await study(federation)


async def test_rows_without_a_sites_label_are_not_left_out_in_silence(federation, tmp_path, capsys):
    await federation.start(sources(FRAME.assign(ill=FRAME.ill.where(FRAME.index > 0)), tmp_path), **ANY)
    assert (await study(federation))["risk"]["rows"] == 599
    assert "some site leaves rows out as it reads them" in capsys.readouterr().err


@pytest.mark.slow
async def test_strict_sites_take_part(federation, tmp_path):
    await federation.start(sources(FRAME, tmp_path), policy={"strict": True})
    with pytest.raises(fl.JobError, match="not approved yet"):
        await study(federation)
    approve_all(tmp_path, "abc")
    assert (await study(federation))["risk"]["rows"] == 600


async def test_a_site_with_few_complete_rows_sends_no_filler(federation, tmp_path):
    frame = FRAME.assign(age=FRAME.age.where((FRAME.site != 2) | (FRAME.index < 20)))
    await federation.start(sources(frame, tmp_path), **ANY)
    with pytest.raises(fl.JobError, match="c: it has fewer complete rows"):
        await study(federation)
    with pytest.raises(fl.SetupError, match=r"`agee` in `analyses\.t`; did you mean `age`"):
        await study(federation, {"t": {"kind": "table1", "columns": ["agee"]}})


async def test_a_site_takes_only_the_steps_of_the_study(liar, tmp_path):
    datasets = {name: load(source, tmp_path, "d") for name, source in sources(FRAME, tmp_path).items()}
    await liar.start("abc", datasets=datasets, studies="any")
    plan = StudySettings(dataset="d", analyses=RISK).study("abc", [])
    content = StudyTask.of(plan, ContentStep(analysis=plan.analyses[0])).to_plain()
    for kind, changes, code in [
        ("study", {}, "OLD_PROTOCOL"),  # in which a sum can lose sites
        ("survey", {}, "UNSUPPORTED"),
        ("study", {"topic": "times"}, "MALFORMED"),
        ("study", {"analysis": 1}, "MALFORMED"),
        ("study", {"topic": "design", "parameters": {"levels": {"cost": ["1"]}}}, "UNSUPPORTED"),
        ("study", {"topic": "glm", "parameters": {"mean": [], "sd": [], "coefficients": []}}, "UNSUPPORTED"),
    ]:
        assert (await liar.assign("a", kind=kind, query=content | changes)).code == code


def test_a_coordinator_cannot_count_a_value_that_was_not_approved_as_a_category(tmp_path):
    (analysis,) = StudySettings(dataset="d", analyses=RISK).study("abc", []).analyses
    step = DesignStep(analysis=analysis, levels={"arm": ("a", "b", "c")})
    view = views_of(FRAME, tmp_path, {"arm": ("a", "b")})[0]
    assert [count > 0 for count in step.decode(step.compute(view)).counts["arm"]] == [True, True, False]
    assert (view.codes(analysis.predictors[0], ["50", "60"]) == -1).all()


STUDY = """
dataset = "d"
purpose = "<script>alert(1)</script>"
derive = { decades = "age / 10" }
[analyses.baseline]
kind = "table1"
columns = ["age", "=note"]
by = "ill"
[analyses.risk]
kind = "glm"
family = "binomial"
formula = "ill ~ decades + `=note` + dose"
[analyses.hazard]
kind = "cox"
time = "T"
event = "E"
formula = "age + sex"
[analyses.curves]
kind = "km"
time = "T"
event = "E"
step = 10
by = "=note"
[analyses.twice]
kind = "glm"
family = "gaussian"
formula = "cost ~ age + decades"
"""


async def test_the_command_writes_a_folder_that_predicts(federation, tmp_path, monkeypatch):
    frame = FRAME.assign(**{"=note": FRAME.arm.map({"a": "<b>", "b": "x&y", "c": "z"})})
    await federation.start(sources(frame, tmp_path), **ANY)
    (file := tmp_path / HUB / "study.toml").write_text(f"workers = {json.dumps(federation.addresses)}{STUDY}")
    (out := tmp_path / HUB / "runs" / "study").mkdir(parents=True)
    (out / "twice.csv").write_text("of an earlier run")
    monkeypatch.setattr("secagg_fl.cli.run_until_stopped", lambda work, *_: asyncio.run(work()))
    result = await command("study", file, "--json")
    found = json.loads(result.stdout)
    assert result.exit_code == 1 and "twice: the term `decades` is collinear with `age`" in result.stderr
    assert list(found["twice"]) == ["error"] and set(found["curves"]["groups"]) == {"all", "<b>", "x&y", "z"}
    assert json.loads((out / "study.json").read_text()) == {"format": 1, "analyses": found}
    assert "Hazard ratio" in (await command("study", file)).stdout

    assert sorted(path.name for path in out.glob("*.csv")) == [
        f"{name}.csv" for name in ("baseline", "curves.at-risk", "curves", "hazard", "risk", "study.rows")
    ]
    cells = [
        cell
        for path in out.glob("*.csv")
        for row in csv.reader(path.read_text().splitlines())
        for cell in row
    ]
    assert "'=note[T.z]" in cells and not any(cell.startswith("=") for cell in cells)
    page = (out / "study.html").read_text()
    assert (
        "<script" not in page
        and "= <b>" not in page
        and "><b><" not in page
        and "is collinear" in page
        and "Efron" in page
    )
    texts = {path.stem: "".join(ElementTree.parse(path).getroot().itertext()) for path in out.glob("*.svg")}
    assert texts.keys() == {"risk", "hazard", "curves"} and "<b>" in texts["curves"]

    new = frame.head(40).rename(columns={"=note": "note"})
    frame.head(40).drop(columns="ill").to_csv(tmp_path / "new.csv", index=False)
    result = await command(
        "predict", out / "risk.model.json", tmp_path / "new.csv", "--out", tmp_path / "p.csv"
    )
    fit = smf.logit("ill ~ age + note + I(dose * 1e4)", frame.rename(columns={"=note": "note"})).fit(disp=0)
    predicted = pd.read_csv(tmp_path / "p.csv").probability_1
    assert predicted.tolist() == approx(fit.predict(new).tolist(), nan_ok=True) and predicted.isna().any()
    assert "Wrote 40 predictions" in result.stdout and "so there is no prediction" in result.stderr
    result = await command("predict", out / "risk.model.json", tmp_path / "new.csv", "--model", "net.py:Net")
    assert result.exit_code == 2 and "--model is for a `site_model`" in result.stderr
    assert (
        "hazard.model.json, risk.model.json" in (await command("predict", out, tmp_path / "new.csv")).stderr
    )


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"analyses": {"../up": RISK["risk"]}}, "cannot be called '../up'"),
        ({"analyses": {"a": {"kind": "coxx"}}}, "did you mean `cox`"),
        (
            {"analyses": {"a": RISK["risk"] | {"formula": "age"}}},
            r"`analyses\.a`: `formula` needs an outcome",
        ),
        ({"analyses": {"a": RISK["risk"] | {"familly": "x"}}}, "did you mean `family`"),
        ({"analyses": {"a": {"kind": "km", "time": "T", "event": "E"}}}, r"`analyses\.a\.step` is missing"),
        ({"label": "ill"}, "`label` is a key of a job"),
        ({"sites": ["a", "b"]}, "needs 3 names"),
    ],
)
def test_a_mistake_in_the_keys_is_named(keys, why):
    with pytest.raises(fl.SetupError, match=why):
        StudySettings.checked({"dataset": "d", "analyses": RISK} | keys)


def test_every_key_of_study_is_typed():
    others = {"analyses", "dataset", "features", "label", "missing_inputs", "min_workers", "protocol"}
    assert StudyKeys.__annotations__.keys() == StudySettings.model_fields.keys() - others
