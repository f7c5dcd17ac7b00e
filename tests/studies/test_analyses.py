"""Each analysis equals pandas, SciPy, statsmodels or lifelines on the pooled rows, or says why it cannot."""

import itertools

import lifelines
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from lifelines.statistics import multivariate_logrank_test
from lifelines.utils import concordance_index, median_survival_times
from pytest import approx
from scipy import optimize, stats
from statsmodels.stats.oneway import anova_oneway

from secagg_fl.errors import SetupError
from secagg_fl.studies import newton
from secagg_fl.studies.base import AnalysisFailed
from secagg_fl.studies.cox import Cox
from secagg_fl.studies.formula import parse_formula, parse_variable, spoken
from secagg_fl.studies.glm import Glm, GlmStep
from secagg_fl.studies.km import KaplanMeier
from secagg_fl.studies.suppression import suppressed
from secagg_fl.studies.table1 import Table1
from secagg_fl.training.metrics.concordance import count_pairs
from tests.studies.pooled import analyse, patients, views_of

FRAME = patients()


def glm(formula, family="binomial"):
    return Glm(name="x", family=family, **parse_formula(formula)._asdict())


def cox(formula, ridge=0.0):
    return Cox(name="x", time="T", event="E", terms=parse_formula(formula).terms, ridge=ridge)


def table1(columns, by=None):
    return Table1(name="x", columns=tuple(map(parse_variable, columns)), by=by)


def column(found, key, names):
    return np.array([found["terms"][name][key] for name in names])


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("y ~ a*b - b", "a + a:b"),
        ("y ~ a:b + (a + `c d`):C(e, ref='x') + a", "a + a:b + a:C(e) + c d:C(e)"),
        ("y ~ . - b + offset(log(t))", "a"),
        ("y ~ . + C(b)", "a + t + C(b)"),
        ("y ~ 1", "1"),
    ],
)
def test_a_formula_becomes_terms(text, terms):
    assert spoken(parse_formula(text, ["a", "b", "t", "y"]).terms) == terms


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("y ~ __import__('os')", "make other columns with `derive`"),
        ("y ~ a - 1", "only a column"),
        ("y ~ 0 + a", "always has its intercept"),
        ("y ~ a +", "expected at its end"),
        ("y ~ a b", '"b" is out of place'),
        ("y ~ a + C(a):b", "two ways"),
        ("y ~ a + C(a)", "two ways"),
        ("y ~ y", "also a term"),
        ("y ~ (a", '"\\)" is missing'),
        ("y ~ " + "(" * 5000, "too many brackets"),
        ("y ~ a*b*c*d*e", "interaction of over 4"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_formula_is_explained(text, why):
    with pytest.raises(SetupError, match=why):
        parse_formula(text)


@pytest.mark.parametrize(
    ("family", "formula"),
    [
        ("binomial", "ill ~ age + sex + C(stage) + arm + dose + year"),
        ("binomial", "ill ~ arm * age + C(stage):sex"),
        ("binomial", "ill ~ 1"),
        ("gaussian", "cost ~ age * year + arm + dose"),
        ("poisson", "visits ~ age + C(sex) * arm"),
    ],
)
async def test_glm_equals_statsmodels(family, formula, tmp_path):
    found = await analyse(glm(formula, family), FRAME, tmp_path)
    kind = {"binomial": sm.families.Binomial, "poisson": sm.families.Poisson}.get(family)
    fit = smf.glm(formula, FRAME, family=kind()).fit(tol=1e-13) if kind else smf.ols(formula, FRAME).fit("qr")
    names = list(fit.params.index)
    assert (found["rows"], set(found["terms"])) == (fit.nobs, set(names))
    for key, expected in {
        "estimate": fit.params,
        "se": fit.bse,
        "p": fit.pvalues,
        "ci": fit.conf_int(),
    }.items():
        assert column(found, key, names) == approx(expected.to_numpy(), rel=1e-6)
    assert found["deviance"] == approx(fit.deviance if kind else fit.ssr, rel=1e-9)


async def test_an_offset_and_a_reference_level(tmp_path):
    found = await analyse(glm("visits ~ C(arm, ref='B') + offset(log(years))", "poisson"), FRAME, tmp_path)
    formula = "visits ~ C(arm, Treatment('b'))"
    fit = smf.glm(formula, FRAME, family=sm.families.Poisson(), exposure=FRAME.years).fit(tol=1e-13)
    names = ["Intercept", "C(arm)[T.a]", "C(arm)[T.c]"]
    assert column(found, "ratio", names) == approx(np.exp(fit.params.to_numpy()), rel=1e-8)
    assert found["deviance"] == approx(fit.deviance)


async def test_a_category_that_is_rare_everywhere_counts_only_if_it_is_listed(tmp_path):
    frame = FRAME.copy()
    frame.loc[:5, ["arm", "ill"]] = [["rare", n % 2] for n in range(6)]
    found = await analyse(glm("ill ~ arm"), frame, tmp_path)
    assert (found["rows"], found["levels"]) == (594, {"arm": ("a", "b", "c")})
    assert "rare at every site" in found["warnings"][0]
    found = await analyse(glm("ill ~ arm"), frame, tmp_path, {"arm": ("c", "none", "rare", "a", "b")})
    assert (found["rows"], found["levels"], found["warnings"]) == (600, {"arm": ("c", "rare", "a", "b")}, [])


@pytest.mark.parametrize("arm", [None, "rare"])
@pytest.mark.parametrize(
    "analysis", [table1(["T"], "arm"), KaplanMeier(name="x", time="T", event="E", step=1, by="arm")]
)
async def test_rows_in_no_group_are_warned_of(analysis, arm, tmp_path):
    frame = FRAME.copy()
    frame.loc[10:15, "T"] = np.nan  # km leaves these out too, but not for their group
    whole = await analyse(analysis, frame, tmp_path)
    assert whole["warnings"] == []
    frame.loc[:5, "arm"] = arm
    found = await analyse(analysis, frame, tmp_path)
    assert found["left_out"] == whole["left_out"] + 6
    (warning,) = found["warnings"]
    assert "whose `arm` is missing, is rare at every site" in warning
    listed = await analyse(analysis, frame, tmp_path, {"arm": ("a", "b", "c", "rare")})
    assert listed["warnings"] == ([] if arm else [warning])


@pytest.mark.parametrize("ridge", [0.0, 0.1])
async def test_cox_equals_lifelines(ridge, tmp_path):
    found = await analyse(cox("age + sex + arm + years", ridge), FRAME, tmp_path)
    frame = FRAME[["age", "sex", "years", "T", "E", "site"]].assign(b=FRAME.arm == "b", c=FRAME.arm == "c")
    options = {"precision": 1e-12, "r_precision": 1e-16}
    fit = lifelines.CoxPHFitter(penalizer=ridge).fit(frame, "T", "E", strata="site", fit_options=options)
    names = ["age", "sex", "years", "arm[T.b]", "arm[T.c]"]
    for key, name in {"estimate": "coef", "se": "se(coef)", "p": "p", "ratio": "exp(coef)"}.items():
        assert column(found, key, names) == approx(fit.summary[name].to_numpy(), rel=1e-6)
    assert (found["events"], found["concordance"]) == (FRAME.E.sum(), approx(fit.concordance_index_))


@pytest.mark.parametrize("rows", [8, 33, 256])
def test_pairs_are_counted_as_by_lifelines(rows):
    time, event, risk = np.random.default_rng(rows).integers(0, [[6], [2], [5]], (3, rows))
    pairs, in_order = count_pairs(time, event == 1, risk)
    assert in_order / (2 * pairs) == approx(concordance_index(time, -risk, event))


async def test_km_equals_lifelines(tmp_path):
    found = await analyse(KaplanMeier(name="x", time="T", event="E", step=3, by="arm"), FRAME, tmp_path)
    frame = FRAME.assign(T=np.ceil(FRAME["T"] / 3) * 3)
    assert frame["T"].max() > 3 * 128  # so the first grid is too short
    for name, own in [("all", frame), *frame.groupby("arm")]:
        curve, fit = found["groups"][name], lifelines.KaplanMeierFitter().fit(own["T"], own.E)
        assert set(curve["time"]) >= set(own["T"][own.E == 1])
        assert curve["survival"] == approx(fit.survival_function_.loc[curve["time"]].to_numpy().ravel())
        bounds = fit.confidence_interval_.loc[curve["time"]].to_numpy().T
        assert np.array([curve["low"], curve["high"]]) == approx(bounds)
        assert curve["median"] == fit.median_survival_time_
        assert curve["median_ci"] == median_survival_times(fit.confidence_interval_).to_numpy()[0].tolist()
        at_risk = [(own["T"] >= time).sum() for time in found["at_risk_time"]]
        assert all(shown in (None, n) for shown, n in zip(curve["at_risk"], at_risk, strict=True))
        shown = [n for n in curve["at_risk"] if n is not None]
        assert shown[0] == len(own) and not set(-np.diff([*shown, 0])) & {1, 2, 3, 4}
    test = multivariate_logrank_test(frame["T"], frame.arm, frame.E)
    assert found["log_rank"] == approx({"chi2": test.test_statistic, "df": 2, "p": test.p_value})


@pytest.mark.parametrize("by", ["ill", "arm"])
async def test_table1_equals_pandas(by, tmp_path):
    found = await analyse(table1(["age", "dose", "cost", "sex", "C(stage)"], by), FRAME, tmp_path)
    groups = {str(name): own for name, own in FRAME.groupby(by)}
    for name, own in {"all": FRAME, **groups}.items():
        assert found["groups"][name] == len(own)
        for key in ("age", "dose", "cost"):
            entry, values = found["columns"][key]["groups"][name], own[key]
            assert (entry["n"], entry["missing"]) == (values.count(), values.isna().sum())
            assert (entry["mean"], entry["sd"]) == approx((values.mean(), values.std()), rel=1e-11)
            error = 0 if key == "age" else 0.005 * values.std()
            expected = values.quantile([0.25, 0.5, 0.75]).tolist()
            assert [entry["q1"], entry["median"], entry["q3"]] == approx(expected, abs=error)
        for key in ("sex", "stage"):
            entry, counts = found["columns"][key]["groups"][name], own[key].astype(str).value_counts()
            assert entry["counts"] == counts.to_dict()
            assert entry["percent"] == approx((100 * counts / len(own)).to_dict())
    age, sex, stage = (found["columns"][key] for key in ("age", "sex", "stage"))
    assert age["p"] == approx(anova_oneway([own.age for own in groups.values()]).pvalue)
    assert stage["p"] == approx(stats.chi2_contingency(pd.crosstab(FRAME.stage, FRAME[by])).pvalue)
    for entry, key, lost in ((age, "age", 1), (sex, "sex", 0)):
        pairs = itertools.combinations([own[key] for own in groups.values()], 2)
        differences = (
            abs(a.mean() - b.mean()) / np.sqrt((a.var(ddof=lost) + b.var(ddof=lost)) / 2) for a, b in pairs
        )
        assert entry["smd"] == approx(max(differences))


async def test_table1_withholds_what_would_give_a_small_count_back(tmp_path):
    frame = FRAME.assign(flag=0, few=np.where(FRAME.ill == 1, FRAME.age, np.nan))
    frame.loc[:2, "flag"] = 1
    frame.loc[frame.index[frame.ill == 0][:2], "few"] = 50
    found = (await analyse(table1(["flag", "few"], "ill"), frame, tmp_path))["columns"]
    assert {n for group in found["flag"]["groups"].values() for n in group["counts"].values()} == {None}
    assert {group[key] for group in found["few"]["groups"].values() for key in ("mean", "median")} == {None}
    assert [found[name][key] for name in found for key in ("p", "smd")] == [None] * 4


@settings(max_examples=150)
@given(
    arrays(
        int, st.tuples(st.integers(2, 5), st.integers(1, 3)), elements=st.sampled_from([0, 1, 2, 4, 5, 9, 40])
    )
)
def test_no_small_count_follows_from_a_table_and_its_totals(counts):
    counts[0] += 5 * (counts.sum(0) < 5)  # a smaller group is never shown
    shown = np.array(suppressed(counts), float)
    cells = np.eye(counts.size).reshape(*counts.shape, -1)
    entries = np.concatenate([cells.sum(1, keepdims=True), cells], 1)
    truth = entries @ counts.ravel()
    assert (np.isnan(shown) | (shown == truth)).all()
    known = np.vstack([entries[~np.isnan(shown)], cells.sum(0)])
    is_small = (truth > 0) & (truth < 5)
    assert is_small.any() or not np.isnan(shown).any()
    for entry in entries[is_small][:3]:
        low, high = (
            s * optimize.linprog(s * entry, A_eq=known, b_eq=known @ counts.ravel()).fun for s in (1, -1)
        )
        assert high - low > 0.99


ODD = FRAME.assign(
    months=FRAME.age * 12,
    tell=(FRAME.ill == 1) & (FRAME.age > 70),
    exact=FRAME.ill * 3 + FRAME.years,
    spared=(FRAME.E == 0) & (FRAME.age < 40),
    idle=(FRAME.visits == 0) & (FRAME.age < 40),
    zero=0,
    place=FRAME.site,
).astype({"tell": int, "spared": int, "idle": int})


@pytest.mark.parametrize(
    ("analysis", "why"),
    [
        (glm("ill ~ age + sex + months"), "`months` is collinear with `age`\\."),
        (cox("age + sex + months"), "`months` is collinear with `age`\\."),
        (glm("ill ~ age + tell + sex"), "separation: `tell` predicts"),
        (glm("ill ~ age + exact"), "separation: `exact` predicts"),
        (glm("visits ~ age + idle", "poisson"), "separation: `idle` predicts"),
        (cox("age + spared"), "separation: `spared` predicts"),
        (glm("zero ~ age"), "no events: `zero`"),
        (cox("age").model_copy(update={"event": "zero"}), "no events: `zero`"),
        (KaplanMeier(name="x", time="T", event="zero", step=1), "no events: `zero`"),
        (KaplanMeier(name="x", time="T", event="E", step=1e-4), "Raise `step`"),
        (glm("ill ~ zero"), "`zero` is the same in every"),
        (cox("age + place"), "`place` does not vary"),
        (glm("stage ~ age"), "`stage` must hold only 0 and 1"),
        (glm("arm ~ age", "gaussian"), "`arm` must hold numbers"),
        (glm("cost ~ age", "poisson"), "`cost` is below 0"),
        (glm("months ~ age", "gaussian"), "give `months` exactly"),
        (glm("ill ~ C(arm, ref=z)"), 'reference "z" is not a category'),
    ],
    ids=lambda each: each if isinstance(each, str) else each.kind,
)
async def test_a_failure_is_named_with_its_term(analysis, why, tmp_path):
    with pytest.raises(AnalysisFailed, match=why):
        await analyse(analysis, ODD, tmp_path)


async def test_a_fit_that_does_not_converge_gives_no_figure(tmp_path, monkeypatch):
    monkeypatch.setattr(newton, "MAX_NEWTON_STEPS", 2)
    with pytest.raises(AnalysisFailed, match="no convergence in 2 steps: the estimate of `age`"):
        await analyse(glm("ill ~ age"), FRAME, tmp_path)


async def test_other_coefficients_show_nothing_more_of_the_outcomes(tmp_path):
    """Two sets of outcomes with the same sums give the same step, however steep its coefficients."""
    frame, swapped = FRAME.copy(), FRAME.copy()
    frame.loc[[0, 3, 6, 9], ["age", "ill"]] = [[20, 1], [99, 1], [50, 0], [69, 0]]
    swapped.loc[[0, 3, 6, 9], ["age", "ill"]] = [[20, 0], [99, 0], [50, 1], [69, 1]]
    step = GlmStep(analysis=glm("ill ~ age"), mean=(98.0, 0.5), sd=(1.0, 0.5), coefficients=(0.0, 30.0))
    one, other = (step.decode(step.compute(views_of(each, tmp_path)[0]))[1] for each in (frame, swapped))
    assert (one.value, *one.score) == approx((other.value, *other.score))


def test_a_site_whose_sums_overflow_drowns_the_others(tmp_path):
    analysis = glm("visits ~ age", "poisson")
    step = GlmStep(analysis=analysis, mean=(0.0, 1.0), sd=(1.0, 1.0), coefficients=(0.0, 30.0))
    view = views_of(FRAME, tmp_path)[0]
    first, second = step.compute(view), step.compute(view)
    assert step.decode(first) == (200, None)
    assert all(abs(a - b) > 2**70 for a, b in zip(first[2:], second[2:], strict=True))


@pytest.mark.parametrize("listed", [None, {"arm": ("Placebo", "Drug A", "IIIb")}])
async def test_categories_keep_their_capitals_and_match_whatever_they_are(tmp_path, listed):
    clean = FRAME.assign(arm=FRAME.arm.map({"a": "Placebo", "b": "Drug A", "c": "IIIb"}))
    saved = clean.assign(arm=clean.arm.where(clean.site > 0, clean.arm.str.lower()))

    found = await analyse(glm("ill ~ C(arm, ref='placebo')"), saved, tmp_path, listed)

    fit = smf.logit("ill ~ C(arm, Treatment('Placebo'))", clean).fit(disp=0)
    names = ["Intercept", "C(arm)[T.Drug A]", "C(arm)[T.IIIb]"]
    assert column(found, "estimate", names) == approx(fit.params.to_numpy())
    counted = await analyse(table1(["age"], "arm"), saved, tmp_path, listed)
    assert counted["groups"] == {"all": len(clean), **clean.arm.value_counts()}
