"""A simulated job: members whose keys exist only for it, their hosts, and `fit`."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch import nn

from secagg_fl.coordinator.fit.checks import check_job
from secagg_fl.coordinator.fit.job import Callbacks, OnRound, Result, call, fit
from secagg_fl.coordinator.fit.schedule import ConfigForRound
from secagg_fl.coordinator.server import Server
from secagg_fl.coordinator.settings import FitSettings
from secagg_fl.data import datasets
from secagg_fl.data.datasets import Splits
from secagg_fl.errors import JobError, SetupError
from secagg_fl.extras import require_extra
from secagg_fl.model.config import ModelConfig
from secagg_fl.model.state import duplicate
from secagg_fl.protocol.parameters import MIN_SITES
from secagg_fl.references import resolve
from secagg_fl.runs.state import Record
from secagg_fl.settings import unknown
from secagg_fl.simulation import serialization
from secagg_fl.simulation.availability import Dropouts, availability
from secagg_fl.simulation.engines.local import LocalEngine
from secagg_fl.simulation.host import HostConfig
from secagg_fl.simulation.multiplexer import HostGone, Pipe
from secagg_fl.simulation.router import LinkRouter
from secagg_fl.simulation.settings import SimulateKeys, SimulationOptions
from secagg_fl.text import listed
from secagg_fl.transport.identity import Member, certify, check_name
from secagg_fl.worker.settings import Policy, WorkerSettings

if TYPE_CHECKING:
    from secagg_fl.simulation.engines.ray import RayEngine

T = TypeVar("T")

_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not end a wait
COORDINATOR = "simulator"
_TABLES = {"site_model": "models", "trainer": "trainers", "scorer": "scorers", "update": "updates"}


def simulate(
    config: ModelConfig,
    sites: Iterable[Any] | Mapping[Any, Any],
    *,
    rounds: int,
    on_round: OnRound | None = None,
    config_for_round: ConfigForRound | None = None,
    progress: bool = True,
    **keys: Unpack[SimulateKeys],
) -> Result:
    """Trains a copy of `config.model` over simulated sites, and returns what `Coordinator.fit` returns.

    `sites` is a list, or a dict by name, with a dataset or a (train, test) pair for each site. `keys` are
    those of `fit`, and from [simulation]: engine, processes, device, dropouts, rounds_on, groups, models,
    trainers, scorers, updates and policy. None is a key's default. Raises SetupError or JobError.
    """
    if not isinstance(config, ModelConfig):
        raise SetupError(f"`config` should be a ModelConfig(model=...), not a {type(config).__name__}")
    fit_keys, option_keys = FitSettings.model_fields.keys(), SimulationOptions.model_fields.keys()
    for key in sorted(keys.keys() - fit_keys - option_keys):
        raise SetupError(unknown(f"argument `{key}`", key, fit_keys | option_keys))
    given = {"dataset": "simulated", "rounds": rounds} | {k: v for k, v in keys.items() if v is not None}
    settings = FitSettings.checked({k: v for k, v in given.items() if k in fit_keys})
    options = SimulationOptions.checked({k: v for k, v in given.items() if k in option_keys})
    for key in (key for key in ("trainer", "scorer") if callable(getattr(config, key))):
        listed_code = getattr(options, _TABLES[key]) | {key: getattr(config, key)}
        options, config = (
            options.model_copy(update={_TABLES[key]: listed_code}),
            replace(config, **dict[str, Any]({key: key})),
        )
    names, data = _partitions(sites)
    simulation = Simulation(names, options, config, settings, Path.cwd())
    return _block_on(simulation.fit(data, on_round, config_for_round, progress))


def _partitions(sites: object) -> tuple[list[str], list[Splits]]:
    if isinstance(sites, str) or not isinstance(sites, Iterable):
        raise SetupError(
            f"`sites` should be a list or a dict, with a (train, test) pair for each site, not {sites!r:.80}"
        )
    given = dict(sites) if isinstance(sites, Mapping) else dict(enumerate(sites))
    if len(given) < MIN_SITES:
        raise SetupError(f"`sites` holds {len(given)} sites, and a secure sum needs {MIN_SITES} or more.")
    names = list(map(str, given)) if isinstance(sites, Mapping) else numbered(len(given))
    taken = {COORDINATOR}
    for name in names:
        check_name(name)
        if name.casefold() in taken:
            raise SetupError(f"`sites`: the name {name!r} is taken, if capitals are ignored. Choose another.")
        taken.add(name.casefold())
    return names, [datasets.load(source, Path.cwd(), f"sites[{key!r}]") for key, source in given.items()]


def _block_on(work: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _block_in_a_thread(work)  # as in a notebook, whose own loop is waiting for this call
    return asyncio.run(work)


def _block_in_a_thread(work: Coroutine[Any, Any, T]) -> T:
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    def run() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.get_loop().run_until_complete(task)

    with ThreadPoolExecutor(1, "secagg-fl simulation") as thread:
        running = thread.submit(contextvars.copy_context().run, run)
        try:
            while not running.done():
                wait([running], _POLL_SECONDS)
        except BaseException:  # an interrupt, which goes on once the hosts are gone
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(task.cancel)
            raise
    return running.result()


def numbered(count: int) -> list[str]:
    """Names that sort in the order of their numbers."""
    return [f"site-{number:0{len(str(count))}}" for number in range(1, count + 1)]


class Simulation:
    """Making one checks its settings. `base` is where "file.py:name" is looked for."""

    def __init__(
        self,
        names: list[str],
        options: SimulationOptions,
        config: ModelConfig,
        settings: FitSettings,
        base: Path,
    ) -> None:
        self._names, self._options, self._config, self._settings = names, options, config, settings
        check_job(config, settings)  # the coordinator would too, but only once the hosts have started
        if settings.folds:
            raise SetupError("`folds` is for real sites, and a simulation does not take it. Remove it.")
        needed = len(names) if settings.min_workers == "all" else settings.min_workers
        if needed > len(names):
            raise SetupError(f"`min_workers` is {needed}, but there are {len(names)} sites. Lower it.")
        self._is_on = availability(names, options, needed)
        self._worker = _worker_settings(options, config, settings, len(names), base)
        if config.privacy:
            require_extra("privacy", "[config.privacy]")
        if options.engine == "ray":
            require_extra("ray", 'engine = "ray"')

    async def fit(
        self,
        data: list[Splits],
        on_round: OnRound | None = None,
        config_for_round: ConfigForRound | None = None,
        progress: bool = True,
        has_one_source: bool = False,
    ) -> Result:
        """It empties `data` once the hosts have it."""
        keys = {name: Ed25519PrivateKey.generate() for name in sorted((COORDINATOR, *self._names))}
        members = {name: certify(key, name) for name, key in keys.items()}
        server = Server(COORDINATOR, lambda: members, self._names)
        dropouts = Dropouts(self._options.dropouts, self._settings.seed, self._settings.mode)

        async def after_round(record: Record) -> None:
            await router.free_idle_models(record["round"])
            await call(on_round, record)

        with closing(_engine(self._options.engine)) as engine:
            router = LinkRouter(await self._start_hosts(engine, keys, members, data), server.serve, dropouts)
            data.clear()
            callbacks = Callbacks(after_round, config_for_round, self._is_on, has_one_source)
            job = fit(server, self._config, self._settings, callbacks, show_progress=progress)
            try:
                return await router.run(job)
            except JobError as error:
                if not router.first_exception:
                    raise
                raise JobError(f"{error}\n{router.first_exception}") from None

    async def _start_hosts(
        self,
        engine: "LocalEngine | RayEngine",
        keys: Mapping[str, Ed25519PrivateKey],
        members: Mapping[str, Member],
        data: list[Splits],
    ) -> dict[Pipe, dict[int, Member]]:
        names, folder = (
            self._names,
            Path(self._settings.out).absolute() / "sites" if self._settings.out else None,
        )
        count = min(self._options.processes or engine.cores(), len(names))
        # In turn, since neighbours are on together and should not queue for one core.
        hosts = [range(first, len(names), count) for first in range(count)]
        host_configs = []
        for places in hosts:
            sites = {names[at]: (keys[names[at]].private_bytes_raw(), data[at]) for at in places}
            host_configs.append(HostConfig(self._worker, members, self._settings.dataset, sites, folder))
        try:
            pipes = await engine.start(serialization.pack(host_configs))
        except HostGone as why:
            raise JobError(f"a process for the sites did not start: {why}.") from None
        return {
            pipe: {at: members[names[at]] for at in places} for pipe, places in zip(pipes, hosts, strict=True)
        }


def _engine(name: str) -> "LocalEngine | RayEngine":
    if name == "local":
        return LocalEngine()
    from secagg_fl.simulation.engines.ray import RayEngine

    return RayEngine()


def _worker_settings(
    options: SimulationOptions, config: ModelConfig, settings: FitSettings, sites: int, base: Path
) -> WorkerSettings:
    tables: dict[str, Any] = {}
    named = vars(config) | {"update": settings.strategy and settings.strategy.update}
    for key, table in _TABLES.items():
        entries: Mapping[str, Any] = getattr(options, table)
        if (wanted := named.get(key)) is not None and wanted not in entries:
            raise SetupError(
                f"`{key}` is {wanted!r}, but the simulation's `{table}` are: {listed(entries)}. Add it there."
            )
        tables[table] = {name: _code(entry, base, f"{table}.{name}") for name, entry in entries.items()}
    usual: dict[str, Any] = {"max_members": max(sites, Policy().max_members)}
    if settings.mode == "relay":
        usual["share"] = ["model"]
    policy = Policy.checked(usual | options.policy, "policy.")
    if policy.require_approval:
        key = "strict" if policy.strict else "require_approval"
        raise SetupError(f"`policy.{key}` cannot be simulated, as nobody could approve. Remove it.")
    if policy.studies == "approved":  # the user's own data needs nobody's approval
        policy = policy.model_copy(update={"studies": "any"})
    # Unchecked, since a simulated site has no address, and its dataset comes apart from these settings.
    return WorkerSettings.model_construct(
        coordinator=COORDINATOR, device=options.device, threads=1, policy=policy, **tables
    )


def _code(entry: Any, base: Path, key: str) -> Callable[..., Any]:
    if isinstance(entry, nn.Module) and key.startswith("models."):
        return lambda **_: duplicate(entry)  # the sites of one host must not train the same object
    return resolve(entry, base, key) if isinstance(entry, str) else entry
