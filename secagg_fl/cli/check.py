"""The check command: whether a job.toml or a worker.toml would work, and each problem with its fix."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from secagg_fl.cli.budget import read_site, spending
from secagg_fl.cli.output import counted, print_table, say, table_lines
from secagg_fl.coordinator.analysis.preflight import Finding, Findings, check_job_at_sites
from secagg_fl.coordinator.analysis.probe import Probe
from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.coordinator.job_file import read_job
from secagg_fl.coordinator.settings import CoordinatorSettings, FitSettings
from secagg_fl.data.preprocessing import Preprocessing
from secagg_fl.data.tables.columns import Rows
from secagg_fl.data.tables.overview import overview
from secagg_fl.errors import SetupError
from secagg_fl.model import torch_thread
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.settings import blaming
from secagg_fl.text import listed, printable
from secagg_fl.transport.address import Address
from secagg_fl.transport.dial import DialFailed, dial, proxy_for
from secagg_fl.transport.identity import key_in
from secagg_fl.transport.link import Link
from secagg_fl.transport.listen import Listener, is_port_in_use
from secagg_fl.transport.trust import Tls, TrustFolder
from secagg_fl.worker.coordinators import members_for
from secagg_fl.worker.exposure import exposures
from secagg_fl.worker.settings import WorkerSettings
from secagg_fl.worker.site import Resources
from secagg_fl.worker.worker import Worker

_HEADING = ["site", "reachable", "trusted", "version", "dataset", "columns", "shape", "one batch"]
_UNKNOWN = "-"
_KINDS = {"other": "loader", "pictures": "images"}
_BATCH = {True: "runs", False: "fails", None: "not tried"}
_HANDSHAKE_SECONDS = 5.0
_ON_THIS_HOST = {"0.0.0.0": "127.0.0.1", "::": "::1"}


async def check_job(file: Path) -> bool:
    """Prints a table of the sites, and then the problems."""
    job = read_job(file)
    with blaming(file):
        probe = Probe(job.folder, CoordinatorSettings.checked(job.links))
        found = await check_job_at_sites(probe, job.config, settings := FitSettings.checked(job.fit))
        _print_sites(found, settings.protocol)
        if found.preprocessing and found.preprocessing.classes:
            say("", f"Classes: {listed(printable(entry.name) for entry in found.preprocessing.classes)}")
        if found.remarks:
            say("", *(f"note: {remark}" for remark in found.remarks))
        if found.caveats:
            say("", *(f"warning: {caveat}" for caveat in found.caveats))
        if problems := _problems(found):
            say("", *(f"problem: {problem}" for problem in problems))
        if found.mistake:
            raise found.mistake
    sites = len(found.sites)
    if problems:
        ready = sum(bool(finding.batch_runs) and not finding.problems for finding in found.sites.values())
        say("", f"{counted(len(problems), 'problem')}. Sites shown to be ready: {ready} of {sites}.")
    else:
        but = f", but read the {counted(len(found.caveats), 'warning')} above" if found.caveats else ""
        say("", f"The job would run with all {sites} sites{but}.")
    return not problems


def _problems(found: Findings) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, finding in found.sites.items():
        for problem in finding.problems:
            names.setdefault(problem, []).append(name)
    return [*(f"{', '.join(those)}: {printable(why)}" for why, those in names.items()), *found.problems]


def _print_sites(found: Findings, protocol: int | None) -> None:
    has_budgets = any(finding.affordable_rounds is not None for finding in found.sites.values())
    linked = [finding.site for finding in found.sites.values() if finding.site]
    rows = [[*_HEADING, *["affords"] * has_budgets, "policy"]]
    for name, finding in found.sites.items():
        site, rounds = finding.site, finding.affordable_rounds
        cells = _of_missing(finding)
        if site:
            cells = ["yes", _trust(site, linked), site.release, *_data(site, found.preprocessing)]
        affords = [_UNKNOWN if rounds is None else counted(rounds, "round")] * has_budgets
        policy = _policy(site, protocol) if site else _UNKNOWN
        rows.append([name, *cells, _BATCH[finding.batch_runs], *affords, policy])
    print_table(rows)


def _of_missing(finding: Finding) -> list[str]:
    is_distrust = finding.has_refused and "trust/" in finding.problems[0]
    return ["yes" if finding.has_refused else "no", "no" if is_distrust else _UNKNOWN, *[_UNKNOWN] * 4]


def _trust(site: RemoteSite, linked: list[RemoteSite]) -> str:
    """A link proves trust between a site and the coordinator. A sum needs it between the sites too."""
    is_mutual = all(other.identity in site.trusts and site.identity in other.trusts for other in linked)
    return "both ways" if is_mutual else "not by all"


def _data(site: RemoteSite, preprocessing: Preprocessing | None) -> list[str]:
    if site.info is None or (schema := site.info.read_schema()) is None:
        return ["missing" if site.info else _UNKNOWN, _UNKNOWN, _UNKNOWN]
    shape = schema.shape
    if not shape and preprocessing and preprocessing.kind == schema.kind:
        has_columns = {f.name for f in preprocessing.features} <= set(schema.columns)
        shape = preprocessing.input_shape if has_columns else shape
    kind = _KINDS.get(schema.kind, schema.kind)
    return [kind, str(len(schema.columns) or _UNKNOWN), _UNKNOWN if shape is None else str(list(shape))]


def _policy(site: RemoteSite, protocol: int | None) -> str:
    """A job that picks a `protocol` offers no other, so it does not learn which a site has."""
    parts = [f"min_workers {site.min_workers}", *(f"shares {what}" for what in site.discloses)]
    parts += [f"colluders {site.colluders}"] * bool(site.colluders)
    parts += [f"protocol {site.protocols[0]} only"] * (len(site.protocols) == 1 and not protocol)
    if about := site.info:
        parts += [f"strict with {'+'.join(name for name, _ in about.team) or 'no team'}"] * about.strict
        parts += ["needs approval"] * about.require_approval + ["no statistics"] * (not about.statistics)
        parts += [f"budget {about.budget[0]:g}"] if about.budget else []
    return ", ".join(parts)


async def check_site(file: Path) -> bool:
    """It writes nothing. The data comes first, so that it can be seen before any certificate is swapped."""
    settings, trust = read_site(file), TrustFolder(file.parent.absolute())
    with blaming(file):
        resources = await torch_thread.run(Resources.load, settings, trust.member_folder)
        say(*_datasets(resources, file.parent), *_code(settings), f"device: {resources.device}")
    name = Worker.from_file(file).name  # it refuses a `coordinator` that is not in trust/
    problems = [
        f"dataset {dataset} has no training examples; give it some"
        for dataset, splits in resources.datasets.items()
        if not len(splits.train)
    ]
    problems += [f"dataset {name} would not be served: {why}" for name, why in resources.unreadable.items()]
    if not os.access(trust.member_folder, os.W_OK):
        problems.append(f"a worker must be able to write in {trust.member_folder}; grant that")
    exposure: list[str] = []
    for coordinator, terms in settings.served.items():
        members = members_for(coordinator, name, trust, settings.served, file.parent)
        sites = [member for member in members if member != coordinator]
        others = listed((site for site in sites if site != name), 100)
        say(f"trust: this is {name}, its coordinator is {coordinator}, and the other sites are {others}")
        if settings.coordinators:
            say(f"served to {coordinator}: {listed(terms.datasets, 100)}")
        with blaming(file):
            problems += await _link_problems(coordinator, settings, Tls(trust))
        needed = MIN_SITES if terms.policy.min_workers == "all" else terms.policy.min_workers
        if len(sites) < needed:
            problems.append(
                f"trust/ holds {len(sites)} of the {needed} sites that a sum needs; "
                "join a roster, or add the other sites' .crt files with `secagg-fl trust`"
            )
        who = f"a dishonest {coordinator}" if settings.coordinators else "a dishonest coordinator"
        exposure += ["", f"Under this policy, {who} could still:"]
        lines = exposures(terms, resources.only(terms.datasets).budgets, len(sites))
        exposure += [printable(f"- {line}", 2000) for line in lines]
    if problems:
        say("", *(f"problem: {problem}" for problem in problems), "", f"{counted(len(problems), 'problem')}.")
    else:
        say("", "This site is ready.")
    say(*exposure)
    return not problems


async def _link_problems(coordinator: str, settings: WorkerSettings, tls: Tls) -> list[str]:
    if connect := settings.served[coordinator].connect:
        works, how = await _try_dial(connect, coordinator, settings, tls)
    else:
        assert settings.listen is not None
        works, how = await _try_listen(settings.listen, settings, tls)
    say(f"link: {how}" if works else "link: does not work")
    return [] if works else [how]


def _datasets(resources: Resources, folder: Path) -> Iterator[str]:
    spent = spending(folder, resources.budgets)
    for name, splits in resources.datasets.items():
        counts, *facts = splits.summary().split("; ")
        yield printable(f"dataset {name}: {counts}")
        yield from (printable(f"  {fact}", 20_000) for fact in facts)
        if isinstance(splits.train, Rows) and not splits.train.are_images:
            rows = [("column", "missing", "values"), *overview(splits.train, splits.test)]
            yield from (f"    {line}" for line in table_lines(rows))
        if budget := resources.budgets.get(name):
            yield f"  budget: epsilon {spent[name]:.3f} of {budget.epsilon:g} spent (delta {budget.delta:g})"
        yield from (printable(f"  warning: {fault}") for fault in splits.faults())


def _code(settings: WorkerSettings) -> Iterator[str]:
    for table in ("models", "trainers", "scorers", "updates"):
        for name, reference in getattr(settings, table).items():
            yield printable(f"{table.removesuffix('s')} {name}: {reference} loads")


async def _hang_up(_: Link) -> bool:
    """A coordinator enrols a link, in place of an older one, only once it answers the greeting."""
    return False


async def _try_dial(address: Address, name: str, settings: WorkerSettings, tls: Tls) -> tuple[bool, str]:
    """Whether it works, and how or why not. It joins no run, so a running worker keeps its own link."""
    proxy = proxy_for(address, settings.proxy)
    try:
        link = await dial(address, 0, tls, proxy, settings.policy.max_message_bytes)
    except DialFailed as failure:
        hint = " (A coordinator listens only while one of its commands runs.)"
        return False, f"no link to {name} at {address}: {failure}{'' if failure.refused else hint}"
    await link.run(_hang_up, settings.ping_timeout)
    if link.peer.name != name:
        return False, f"{link.peer.name} answers at {address}, not {name}; correct `connect` or `coordinator`"
    return True, f"{name} answers at {address}, and each trusts the other"


async def _try_listen(address: Address, settings: WorkerSettings, tls: Tls) -> tuple[bool, str]:
    listener = Listener(tls, _hang_up, lambda _host, _why: None, 1)
    try:
        await listener.open(address, settings.policy.max_message_bytes)
    except SetupError as error:
        if is_port_in_use(error) and await _is_own_worker(address, tls):
            return True, f"this site's worker is running on {address}; it reads worker.toml only as it starts"
        return False, str(error)
    await listener.close()
    return True, f"a worker can listen on {address}; the coordinator's `check` shows whether it gets through"


async def _is_own_worker(address: Address, tls: Tls) -> bool:
    """The TLS handshake shows whose key is there. Nothing follows it, so the worker logs nothing."""
    host = _ON_THIS_HOST.get(address.host, address.host)
    with suppress(OSError):  # which TimeoutError and SSLError are too
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            _, writer = await asyncio.open_connection(host, address.port, ssl=tls.context(server=False))
        certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
        writer.transport.abort()
        return key_in(certificate) == tls.own.key
    return False
