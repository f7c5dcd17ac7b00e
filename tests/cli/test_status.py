"""The status and reload commands, beside real workers and jobs."""

import json
import os
import re
import threading
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import secagg_fl as fl
from secagg_fl.coordinator import status as of_coordinator
from secagg_fl.local import make_members
from tests.cli.commands import SECAGG_FL, assert_refused, cli, save_rows, wait_until
from tests.faults.job_files import write_site
from tests.faults.relayed import full_batch, network, train_rows
from tests.federation import HUB


def shows(folder, *parts):
    """Waits until the status has them all, and returns the command's result."""
    wait_until(lambda: all(part in cli("status", folder).stdout for part in parts), parts)
    return cli("status", folder)


def arrays(sites, count):
    for site in "abc":
        save_rows(sites.root / f"{site}.npz", count)
    return {site: {"train": str(sites.root / f"{site}.npz")} for site in "abc"}


def test_a_job_shows_at_both_ends_and_nothing_once_it_is_over(sites, tmp_path):
    sites.start(arrays(sites, 10))
    assert shows(tmp_path / "a", "a: a site", "linked: none", "no job").exit_code == 0
    assert cli("status", tmp_path / HUB).exit_code == 3

    with sites.running_job(full_batch(network())):
        assert shows(tmp_path / HUB, "linked: a, b, c", "dataset d, round 2 of 2").exit_code == 0
        assert (
            shows(tmp_path / "a", "linked: hub", "round 1 of 2, waiting for the coordinator").exit_code == 0
        )
        of_site, of_hub = (json.loads(cli("status", tmp_path / n, "--json").stdout) for n in ("a", HUB))
        assert of_site["healthy"] and of_hub["healthy"]
        assert of_site["processes"][0]["jobs"][0]["run"] == of_hub["processes"][0]["jobs"][0]["run"]

    assert json.loads(cli("status", tmp_path / HUB, "--json").stdout) == {"healthy": False, "processes": []}
    shows(tmp_path / "a", "no job")
    assert_refused(cli("status", tmp_path), "not a member's folder")


def test_it_names_the_slow_and_the_missing_and_the_time_left(sites, tmp_path, monkeypatch, own_threads):
    monkeypatch.setattr(of_coordinator, "_SLOW_SECONDS", 0.2)
    go_on = threading.Event()

    def trainer(model, dataset, task):
        model[0].bias.data += 1
        assert task.site != "c" or task.round < 4 or go_on.wait(120)

    sites.start({site: train_rows(site) for site in "abcd"}, trainers={"t": trainer})
    sites.do(sites.federation.stop("d"))

    async def fit():
        async with fl.Coordinator(tmp_path / HUB, sites.federation.addresses, listen="127.0.0.1:0") as hub:
            config = full_batch(network(), trainer="t")
            await hub.fit(config, dataset="d", rounds=5, join_timeout=1, score_every=0, on_round=len)

    job = sites.begin(fit())
    try:
        result = shows(
            tmp_path / HUB, "round 4 of 5, train, about", "slow: c", "missing: d (it has not dialled in)"
        )
        shows(tmp_path / "c", "round 4 of 5, training, about")
    finally:
        go_on.set()
    job.result(120)
    assert result.exit_code == 0


def test_a_job_that_waits_for_approval_says_so(sites, tmp_path):
    (tmp_path / "t.csv").write_text("age,ill\n" + "".join(f"{row * 7 % 50},{row % 2}\n" for row in range(99)))
    sites.start({site: {"train": str(tmp_path / "t.csv"), "label": "ill"} for site in "abc"})
    job = sites.begin(
        sites.federation.fit(fl.ModelConfig(model="linear"), where="age > 29", rejoin_timeout=120)
    )
    try:
        asked = re.search(r"approval: (\w+)", shows(tmp_path / HUB, "at a, b, c").stdout)[1]
        shows(tmp_path / "b", f"waits for approval: {asked}")
    finally:
        job.cancel()


def test_a_job_with_too_few_sites_is_not_healthy(sites, tmp_path):
    sites.start(arrays(sites, 10))
    with sites.running_job(full_batch(network())):
        address = sites.federation.workers["a"].address
        sites.do(sites.federation.stop("a"))
        assert shows(tmp_path / HUB, "problem: 2 sites are linked, and the job needs 3").exit_code == 1
        sites.do(sites.federation.add("a", arrays(sites, 10)["a"], listen=address))


def test_new_jobs_get_the_new_data_and_a_running_one_keeps_the_old(sites, tmp_path):
    sites.start(arrays(sites, 10))
    with sites.running_job(full_batch(network())) as results:
        save_rows(tmp_path / "a.npz", 17)
        result = cli("reload", tmp_path / "a")
        assert result.exit_code == 0 and "the old stay with run" in result.stdout
        assert sites.do(sites.federation.fit(full_batch(network()))).history[0]["examples"] == 37
    assert [record["examples"] for record in results[0].history] == [30, 30]
    assert '"event": "reload"' in (tmp_path / "a/audit.jsonl").read_text()


def test_data_that_cannot_be_read_again_stay_as_they_were(sites, tmp_path):
    sites.start(arrays(sites, 10))
    (tmp_path / "a.npz").write_bytes(b"half an export")

    assert_refused(cli("reload", tmp_path / "a"), "stay as they were", "a.npz")
    assert shows(tmp_path / "a", "problem: dataset d could not be read").exit_code == 1
    assert sites.do(sites.federation.fit(full_batch(network()))).history[0]["examples"] == 30

    save_rows(tmp_path / "a.npz", 11)
    assert cli("reload", tmp_path / "a").exit_code == cli("status", tmp_path / "a").exit_code == 0
    assert_refused(cli("reload", tmp_path / HUB), "no worker", status=1)


@pytest.mark.slow
def test_real_processes_and_prometheus(start, tmp_path):
    make_members(tmp_path, [HUB, "a"])
    file = write_site(tmp_path, "a", connect="127.0.0.1:9")
    worker, metrics = start(*SECAGG_FL, "worker", file), start(*SECAGG_FL, "status", file, "--prometheus", 0)
    metrics.wait_for("/metrics")
    url = re.search(r"http://127\.0\.0\.1:\d+/metrics", metrics.output)[0]

    def scrape():
        text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode()
        return {s.name: s.value for family in text_string_to_metric_families(text) for s in family.samples}

    worker.wait_for("ready on")
    assert scrape() == {"secagg_fl_processes": 1, "secagg_fl_healthy": 1, "secagg_fl_approvals_waiting": 0}
    twin = start(*SECAGG_FL, "worker", file)
    assert twin.finish() == 2 and "running already" in twin.output

    worker.process.kill()
    worker.finish()
    assert cli("status", file).exit_code == 3 and scrape()["secagg_fl_healthy"] == 0
    start(*SECAGG_FL, "worker", file).wait_for("ready on")
    assert len(list((tmp_path / "a/status").glob("*.json"))) == 1


def test_a_process_that_hangs_is_not_healthy(sites, tmp_path):
    sites.start(arrays(sites, 10))
    (file,), go_on, stuck = (tmp_path / "a/status").glob("*.json"), threading.Event(), threading.Event()

    async def hang():
        stuck.set()
        go_on.wait(60)

    sites.begin(hang())
    assert stuck.wait(60)
    os.utime(file, (0, file.stat().st_mtime - 100))
    result = cli("status", tmp_path / "a")
    go_on.set()

    assert result.exit_code == 1 and "has not written its status for 100 s" in result.stdout
