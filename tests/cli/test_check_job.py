import json

import pytest

from secagg_fl.version import __version__
from secagg_fl.worker.session import Session
from tests.cli.commands import assert_refused, cli, wait_until
from tests.cli.sites import LINEAR, files_in, free_address, held_port, problems, row_of
from tests.data.samples import config, patients, saved, three_tables
from tests.federation import rows

NET = "import torch\ndef Net():\n    return torch.nn.Linear(5, 3)\n"


def own_model(sites, top="rounds = 2", **more):
    (sites.root / "hub/net.py").write_text(NET)
    return sites.job(top, 'model = "net.py:Net"', **more)


def test_a_sound_job_passes_and_nothing_is_trained_or_written(sites, tmp_path):
    sites.start(three_tables(tmp_path))
    file = sites.job()
    before = files_in(tmp_path / "hub")
    result = cli("check", file)
    assert result.exit_code == 0, result.output
    assert row_of("b", result) == f"b yes both ways {__version__} table 3 [4] runs min_workers 3"
    assert "Classes: ill, well" in result.stdout and "there will be no test scores" in result.stdout
    assert files_in(tmp_path / "hub") == before and not (tmp_path / "hub/runs").exists()
    assert not (tmp_path / "a/runs").exists()

    assert cli("run", file).exit_code == 0
    before = files_in(tmp_path / "hub/runs")
    assert "holds 2 rounds of this job" in cli("check", file).stdout
    assert_refused(cli("check", sites.job(config=LINEAR.replace("0.5", "0.1"))), "holds another job")
    assert files_in(tmp_path / "hub/runs") == before


def test_each_problem_is_named_with_its_fix(sites, tmp_path):
    datasets = three_tables(tmp_path)
    lacking = saved(patients(4).drop(columns="dose"), tmp_path / "e.csv")
    sites.start(
        datasets | dict.fromkeys(["doubted", "other", "shy", "stranger"], datasets["a"]) | {"e": lacking}
    )
    sites.restart("other", None, datasets={"another": datasets["a"]})
    sites.restart("shy", datasets["a"], policy={"require_approval": True})
    (tmp_path / "a/trust/doubted.crt").unlink()
    (tmp_path / "b/trust/doubted.crt").unlink()
    (tmp_path / "hub/trust/stranger.crt").unlink()
    with held_port() as down:
        result = cli("check", sites.job("rounds = 2\njoin_timeout = 100000", more_workers=[down]))
    found, stranger = problems(result), sites.federation.workers["stranger"].address
    assert "doubted: it is not trusted by a, b; add doubted.crt to their trust/" in found
    assert "other: it has no dataset of that name" in found
    assert "shy: it waits for its operator to approve this model" in found
    assert "e: its table lacks the column `dose`" in found
    assert f"{stranger}: its key is not in this member's trust/" in found
    assert f"{down}: its host refused the connection" in found
    assert len(found.splitlines()) == 6 and "ready: 3 of 9" in result.stdout
    assert row_of(down, result).startswith(f"{down} no - ")
    assert row_of(stranger, result).startswith(f"{stranger} yes no ")
    assert "not tried min_workers 3, needs approval" in row_of("shy", result)


def test_with_two_sites_it_says_what_it_could_not_try(sites, tmp_path):
    sites.start({"a": rows(9), "b": rows(9, features=6)})
    with held_port() as down:
        assert "no batch was tried, since agreeing on the preprocessing takes 3 sites" in problems(
            cli("check", sites.job(more_workers=[down]))
        )
        result = cli("check", own_model(sites, more_workers=[down]))  # this needs no preprocessing
    assert " runs " in row_of("a", result) and " fails " in row_of("b", result)
    assert "b: the model or the loss does not fit its data" in problems(result)
    sites.restart("b", rows(9))
    listening = own_model(sites, 'rounds = 1\nlisten = "127.0.0.1:0"')
    assert problems(cli("check", listening)).startswith("the job needs 3 sites, and trust/ holds 2")


def test_policy_that_the_job_needs(sites):
    sites.start(dict.fromkeys("abc", rows(9)))
    sites.restart("a", rows(9), policy={"share": ["model"]})
    relay = problems(cli("check", own_model(sites, 'rounds = 1\nmode = "relay"')))
    assert relay.startswith("b, c: the job needs its model") and 'share = ["model"]' in relay
    assert "b, c: too few other sites withhold" in problems(cli("check", own_model(sites)))


def test_a_mistake_in_the_file_exits_2_even_if_only_the_sites_show_it(sites, tmp_path):
    sites.start(three_tables(tmp_path))
    assert_refused(cli("check", sites.job("ronds = 2")), "did you mean `rounds`")
    assert_refused(cli("check", sites.job("rounds = 2\nmin_workers = 4")), "`workers` lists 3")
    assert_refused(cli("check", tmp_path / "a"), "name the file")
    result = cli("check", sites.job("rounds = 2\nscales = { ages = [50, 10] }"))
    assert_refused(result, "job.toml", "did you mean `age`")
    assert "not tried" in row_of("a", result)
    assert_refused(cli("check", own_model(sites)), "the model does not fit the dataset")


def test_it_never_disturbs_a_running_job(sites, tmp_path):
    datasets, address = three_tables(tmp_path), free_address()
    sites.start(datasets | {"caller": datasets["a"]})
    sites.restart("caller", datasets["a"], connect=address)
    job = sites.job(f'rounds = 2\nlisten = "{address}"')
    site = sites.worker_file("caller", f'connect = "{address}"', datasets["a"])
    with sites.running_job(config(), listen=address) as results:
        before = files_in(tmp_path / "hub/runs"), files_in(tmp_path / "caller/runs")
        assert "would run with all 4 sites" in cli("check", job).stdout
        assert json.loads(cli("stats", job, "--json").stdout)["sites"] == ["a", "b", "c", "caller"]
        wait_until(lambda: f"link: hub answers at {address}" in cli("check", site).stdout, "the job's port")
        assert (files_in(tmp_path / "hub/runs"), files_in(tmp_path / "caller/runs")) == before
    assert [line["workers"] for line in results[0].history] == [["a", "b", "c", "caller"]] * 2
    for name in ("a", "caller"):
        assert (tmp_path / name / "audit.jsonl").read_text().count('"event": "link"') == 1
    assert "would run with all 4 sites" in cli("check", job).stdout


def test_a_site_of_the_first_release_is_sent_no_task(sites, tmp_path, monkeypatch):
    status = Session._status

    def as_of_old(self, dataset):
        return status(self, "" if self._site.name == "old" else dataset)

    monkeypatch.setattr(Session, "_status", as_of_old)
    sites.start(dict.fromkeys(["a", "b", "c", "old"], rows(9)))
    result = cli("check", sites.job())
    assert problems(result).startswith("old: it runs an older secagg-fl")
    assert " runs " in row_of("a", result)
    assert "old: it runs an older" in cli("stats", sites.job()).stderr
    assert '"task"' not in (tmp_path / "old/audit.jsonl").read_text()


def test_the_rounds_that_it_says_a_budget_affords_are_those_that_run(sites, tmp_path):
    pytest.importorskip("opacus")
    datasets = three_tables(tmp_path, budget={"epsilon": 1.0})
    sites.start(datasets)
    assert "a, b, c: its dataset has a privacy budget, so" in problems(cli("check", sites.job()))

    top = 'classes = ["ill", "well"]\ncategories = { ward = ["east"] }\nrounds = '
    private = f"{LINEAR}\nprivacy = {{ noise_multiplier = 7.0 }}"
    assert "affords 3 of the 9 rounds to come" in problems(cli("check", sites.job(f"{top}9", private)))
    site = sites.worker_file(
        "a", 'listen = "127.0.0.1:0"', {"train": "gone.csv"}, "budget = { epsilon = 1.0 }"
    )
    assert cli("budget", site, "--json").stdout == '{"d": {"spent": 0.0, "epsilon": 1.0, "delta": 1e-05}}\n'

    assert cli("run", sites.job(f"{top}2", private)).exit_code == 0
    result = cli("check", sites.job(f"{top}3", private))
    assert result.exit_code == 0 and "runs 1 round min_workers 3, budget 1" in row_of("a", result)
    assert "Stopped after round 3" in cli("run", sites.job(f"{top}9", private)).stdout
    spent, left = map(float, row_of("d", cli("budget", site)).split()[1:3])
    assert 0.9 < spent <= 1 and left == pytest.approx(1 - spent)
