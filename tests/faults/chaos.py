"""Kills, freezes, cuts and delays the real processes of two jobs at once, and checks every round of both.

python -m tests.faults.chaos --rounds 1000 --faults 200 --seed 1 FOLDER
"""

import argparse
import asyncio
import json
import random
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import psutil

from secagg_fl.local import make_members
from tests.faults import chaos_site
from tests.faults.chaos_check import JOBS, SITES, Checker
from tests.faults.processes import Command, logged_rounds, until, write_toml
from tests.faults.relay import Relay

HUB, LISTENING, DIALLING = "hub", "ace", "bd"
NEVER_KILLED = "ab"  # so that a leak has the whole run to show
KINDS = ("kill", "freeze", "cut", "silence", "delay")
PING_TIMEOUT = 3
STALL_SECONDS = 300  # the longest that a job may go without counting any one site


class Fault(NamedTuple):
    round: int  # of whichever job gets there first
    kind: str
    victim: str  # a site, or a job for its coordinator
    lag: float  # seconds into the round
    seconds: float


def lead_of(rounds):
    """By how many rounds a job may run ahead of the other, or of a fault that is due, until it is slowed."""
    return 1 + rounds // 40


def plan(seed, rounds, count):
    """The kinds take turns. The first and third kill and freeze, and some later ones, hit a coordinator."""
    rng, faults = random.Random(seed), []
    coordinators = {"kill": cycle(reversed(JOBS)), "freeze": cycle(JOBS)}
    for turn, number in enumerate(sorted(rng.sample(range(2, rounds - lead_of(rounds) - 4), count))):
        lap, kind = turn // len(KINDS), KINDS[turn % len(KINDS)]
        victim = rng.choice([site for site in SITES if kind != "kill" or site not in NEVER_KILLED])
        # A coordinator's last life is a long one too.
        may_hit_hub = kind == "freeze" or (kind == "kill" and (lap <= 2 or number < rounds / 2))
        if may_hit_hub and (lap in (0, 2) or (lap > 2 and rng.random() < 0.4)):
            victim = next(coordinators[kind])
        faults.append(Fault(number, kind, victim, rng.uniform(0, 0.1), rng.uniform(0, 1.7 * PING_TIMEOUT)))
    return faults


def port_to_share():
    """Below those that the system hands out, so that no program is given it while neither job holds it."""
    for port in random.sample(range(20_000, 30_000), 20):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
    raise AssertionError("no port is free")


class Members:
    """Every link goes through a relay: one for a site that dials, and one a job for a site that listens."""

    def __init__(self, root, rounds, protocol, relays):
        self.root, self._relays, self.commands = root, relays, {}
        self._delayed, self._slowed = set(), set()
        make_members(root, [HUB, *SITES])
        for member in (HUB, *SITES):
            shutil.copy(chaos_site.__file__, root / member / "own.py")
        links, port = {"ping_timeout": PING_TIMEOUT, "proxy": False}, port_to_share()
        self._files = {}
        for site in SITES:
            place = {"listen": "127.0.0.1:0"}
            if site in DIALLING:
                place, relays[site, None].target = {"connect": relays[site, None].address}, port
            code = {
                "datasets": {"d": {"loader": "own.py:data"}},
                "models": {"m": "own.py:Model"},
                "trainers": {"t": "own.py:train"},
                "scorers": {"s": "own.py:score"},
                "updates": {"u": "own.py:Memory"},
            }
            keys = {"coordinator": HUB, **place, **links, **code}
            self._files[site] = write_toml(root / site / "worker.toml", keys)
        config = {"model": "own.py:Model", "site_model": "m", "scorer": "s"}
        one_step = {"loss": "mse", "batch_size": 0, "optimizer": "SGD", "optimizer_args": {"lr": 1.0}}
        methods = {
            "plain": {"config": config | {"trainer": "t"}},
            "stateful": {"config": config | one_step, "strategy": "own.py:Momentum"},
        }
        for job in JOBS:
            (root / "received" / job).mkdir(parents=True)
            keys = {
                "workers": [relays[site, job].address for site in LISTENING],
                "listen": port,
                "dataset": "d",
                "rounds": rounds,
                "protocol": protocol,
                "out": job,
                "join_timeout": STALL_SECONDS,
            }
            self._files[job] = write_toml(root / HUB / f"{job}.toml", keys | links | methods[job])

    async def start(self, name):
        served = self._relays_of(name) if name in set(LISTENING) else []
        for relay in served:
            relay.target = None  # another program may be given the old port
        command = self.commands[name] = Command(self._files[name])
        ready = await command.says(
            r"istening on (\S+) for|: ready on .*dialling|rounds already", STALL_SECONDS
        )
        for relay in served:
            relay.target = ready[1]

    async def suffer(self, fault):
        command, relays = self.commands[fault.victim], self._relays_of(fault.victim)
        match fault.kind:
            case "kill":
                command.kill()
                await self.start(fault.victim)
            case "freeze":
                process = psutil.Process(command.process.pid)
                process.suspend()
                await asyncio.sleep(fault.seconds)
                process.resume()
            case "cut":
                for relay in relays:
                    relay.cut()
                    relay.is_down = True
                await asyncio.sleep(fault.seconds / 5)
                for relay in relays:
                    relay.is_down = False
            case "silence":
                for relay in relays:
                    relay.silence()
            case "delay":
                self._delayed.add(fault.victim)
                self._set_delays()
                await asyncio.sleep(fault.seconds / 2)
                self._delayed.remove(fault.victim)
                self._set_delays()

    def slow(self, jobs):
        self._slowed = jobs
        self._set_delays()

    def audit(self, site):
        """Returns the number of flags, which can only be of rounds that were tried again."""
        command = [sys.executable, "-m", "secagg_fl", "audit", "--json", str(self.root / site)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=STALL_SECONDS, check=False)
        assert done.stdout and not done.stderr, done.stderr
        account = json.loads(done.stdout)
        assert [file["chain"] for file in account["files"]] == ["unbroken"], account["flags"]
        assert all("summed twice" in flag for flag in account["flags"]), account["flags"]
        return len(account["flags"])

    def close(self):
        for command in self.commands.values():
            command.kill()

    def _relays_of(self, name):
        return [relay for (site, _), relay in self._relays.items() if site == name]

    def _set_delays(self):
        for (site, job), relay in self._relays.items():
            relay.delay = 0.1 if job in self._slowed else 0.02 if site in self._delayed else 0


class Gauges:
    """Readings of each member's longest-lived process. The first may come before all its imports."""

    def __init__(self):
        self._readings = {}

    def read(self, commands, number):
        for name, command in commands.items():
            with suppress(psutil.Error):
                process = psutil.Process(command.process.pid)
                megabytes, files = round(process.memory_info().rss / 1e6, 1), process.num_fds()
                if megabytes:
                    reading = {"round": number, "MB": megabytes, "open files": files}
                    self._readings.setdefault((name, process.pid), []).append(reading)

    def report(self):
        by_length = sorted(self._readings.items(), key=lambda item: len(item[1]))
        return {
            name: {"start": life[0], "middle": life[len(life) // 2], "end": life[-1]}
            for (name, _), life in by_length
        }


class Job:
    """What has been seen of one job."""

    def __init__(self, root, name):
        self.name, self.out, self._log = name, root / HUB / name, root / HUB / f"{name}.log"
        self.checker = Checker(name, root / "received" / name)
        self.spans = []  # when each round began and ended
        self.restarts = self.gave_up = self.slowed = self._metrics_size = 0
        self._counted_at, self._longest_absence = dict.fromkeys(SITES, time.monotonic()), 0.0

    @property
    def rounds_done(self):
        return len(self.spans)

    def has_news(self):
        file, before = self.out / "metrics.jsonl", self._metrics_size
        self._metrics_size = file.stat().st_size if file.exists() else 0
        return self._metrics_size != before

    def catch_up(self, is_slowed):
        records, now = logged_rounds(self.out), time.monotonic()
        site = min(SITES, key=self._counted_at.get)
        absence = now - self._counted_at[site]
        assert absence < STALL_SECONDS, f"the {self.name} job has stalled, or has not got {site} back"
        self._longest_absence = max(self._longest_absence, absence if self.spans else 0)
        for record in records[self.rounds_done :]:
            self._counted_at |= dict.fromkeys(record["workers"], now)
            self.spans.append((now - record["seconds"], now))
            self.slowed += is_slowed
        self.checker.catch_up(records)

    def report(self, rounds, other):
        records = self.checker.finish(self.out, rounds, self.restarts)
        return {
            "rounds checked": len(self.checker.checked),
            "largest error": self.checker.largest_error,
            "rounds during a round of the other job": sum(
                any(began < other_end and other_began < end for other_began, other_end in other.spans)
                for began, end in self.spans
            ),
            "rounds slowed": self.slowed,
            "rounds by sites": dict(sorted(Counter(len(record["workers"]) for record in records).items())),
            "rounds by site": dict(Counter(site for record in records for site in record["workers"])),
            "most seconds without a site": round(self._longest_absence),
            "rounds tried again": self._log.read_text().count("will be tried again"),
            "models sent and not recorded": self.checker.unrecorded,
            "times the job gave up": self.gave_up,
        }


class Chaos:
    def __init__(self, members, rounds, faults):
        self._members, self._rounds, self._due = members, rounds, faults
        self._jobs, self._gauges = {name: Job(members.root, name) for name in JOBS}, Gauges()
        self._suffering, self._done, self._slowed = {}, Counter(), set()

    async def run(self):
        began, planned = time.monotonic(), len(self._due)
        try:
            for names in (JOBS, SITES):  # so that the jobs begin together
                await asyncio.gather(*map(self._members.start, names))
            await self._follow_the_jobs()
            await asyncio.gather(*self._suffering.values())
        finally:
            for task in self._suffering.values():
                task.cancel()
        jobs = list(self._jobs.values())
        reports = {job.name: job.report(self._rounds, o) for job, o in zip(jobs, jobs[::-1], strict=True)}
        assert not [site for site in SITES if self._members.commands[site].has_ended]
        self._members.close()
        assert not [file for file in self._members.root.glob("*/*.log") if "Traceback" in file.read_text()]
        assert self._done.total() == planned, f"only {self._done.total()} faults came while both jobs ran"
        return {
            "jobs": reports,
            "faults": dict(sorted(self._done.items())),
            "faults while both jobs ran": self._done.total(),
            "audit flags, with unbroken chains": {site: self._members.audit(site) for site in SITES},
            "seconds": round(time.monotonic() - began),
            "resources": self._gauges.report(),
        }

    async def _follow_the_jobs(self):
        running, last_reading = list(self._jobs.values()), 0
        while running:
            await until(lambda: self._has_news(running), STALL_SECONDS)
            for job in list(running):
                has_ended, command = self._has_ended(job), self._members.commands[job.name]
                job.catch_up(job.name in self._slowed)
                if has_ended and command.process.returncode == 0:
                    running.remove(job)
                elif has_ended:  # its right, after so many faults in one round
                    assert "failed 4 times" in command.log, command.log
                    job.gave_up, job.restarts = job.gave_up + 1, job.restarts + 1
                    command.kill()
                    self._suffering[job.name] = asyncio.create_task(self._members.start(job.name))
            behind, ahead = sorted(job.rounds_done for job in self._jobs.values())
            self._start_faults(ahead if behind else 0)  # before that, there is no state to lose
            self._keep_together(behind)
            if last_reading + 10 <= behind and ahead < self._rounds:
                last_reading = behind
                up = {name: c for name, c in self._members.commands.items() if not self._is_suffering(name)}
                self._gauges.read(up, last_reading)

    def _has_news(self, jobs):
        recovered = [name for name in list(self._suffering) if not self._is_suffering(name)]
        return recovered + [job for job in jobs if job.has_news() or self._has_ended(job)]

    def _keep_together(self, behind):
        """Or one job would end while the other's coordinator starts again, or before the last fault."""
        limit = min([behind, *(fault.round for fault in self._due)]) + lead_of(self._rounds)
        self._slowed = {name for name, job in self._jobs.items() if job.rounds_done > limit}
        self._members.slow(self._slowed)

    def _has_ended(self, job):
        return not self._is_suffering(job.name) and self._members.commands[job.name].has_ended

    def _is_suffering(self, name):
        task = self._suffering.get(name)
        if task and task.done():
            self._suffering.pop(name).result()
        return name in self._suffering

    def _start_faults(self, number):
        """A member has one fault at a time, so a fault may come later than planned."""
        for fault in [fault for fault in self._due if fault.round <= number]:
            if not self._is_suffering(fault.victim):
                self._due.remove(fault)
                self._suffering[fault.victim] = asyncio.create_task(self._inflict(fault))

    async def _inflict(self, fault):
        await asyncio.sleep(fault.lag)
        job = self._jobs.get(fault.victim)
        if self._members.commands[fault.victim].has_ended:
            assert job, f"{fault.victim} has ended"
            self._due.append(fault)  # for when it has been started again
        elif all(each.rounds_done < self._rounds for each in self._jobs.values()):
            self._done[f"{fault.kind} {f'{job.name} coordinator' if job else 'site'}"] += 1
            if job and fault.kind == "kill":
                job.restarts += 1
            await self._members.suffer(fault)


async def run_chaos(root, *, seed, rounds, faults, protocol):
    async with AsyncExitStack() as stack:
        lines = [(site, job) for site in SITES for job in (JOBS if site in LISTENING else [None])]
        relays = {line: await stack.enter_async_context(Relay()) for line in lines}
        members = Members(root, rounds, protocol, relays)
        stack.callback(members.close)
        return await Chaos(members, rounds, plan(seed, rounds, faults)).run()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the members, their logs and the run")
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--protocol", type=int, default=2)
    settings = vars(parser.parse_args())
    folder = settings.pop("folder").absolute()
    folder.mkdir(parents=True)
    print(json.dumps(asyncio.run(run_chaos(folder, **settings)), indent=2))
