"""Other jobs, other versions, other addresses and strangers."""

import asyncio
from contextlib import ExitStack, closing, suppress

import pytest

import secagg_fl as fl
from secagg_fl.local import make_members
from secagg_fl.transport import listen
from secagg_fl.version import __version__
from secagg_fl.worker import connection
from secagg_fl.worker.settings import Policy
from tests.faults.processes import until
from tests.faults.relayed import assert_plain_mean, full_batch, network, sites_by_round, train_rows
from tests.federation import HUB


async def start(federation, sites="abc", **settings):
    await federation.start({site: train_rows(site) for site in sites}, **settings)


async def test_a_site_with_all_the_jobs_it_allows_says_so_at_once(protocol, federation, greeted):
    await start(federation, policy={"max_jobs": 1})

    async def second_job(record):
        if record["round"] == 1:
            with pytest.raises(fl.JobError, match="a, b, c: it is busy with other jobs"):
                await federation.fit(full_batch(network()), join_timeout=3600)

    model = network()
    result = await federation.fit(full_batch(model), rounds=2, on_round=second_job)

    assert sorted(greeted) == ["a", "b", "c"]
    assert_plain_mean(model, result)
    assert sites_by_round((await federation.fit(full_batch(model))).history) == ["abc"]


async def test_a_resumed_run_replaces_its_own_dead_links_without_waiting(protocol, relayed, tmp_path):
    relayed.links = {"ping_timeout": 3600}
    await relayed.start("abc")

    def vanish(record):
        for relay in relayed.relays.values():
            relay.silence()
        raise ConnectionAbortedError

    with pytest.raises(ConnectionAbortedError):
        await relayed.fit(full_batch(network()), out=tmp_path / "out", on_round=vanish)
    result = await relayed.fit(full_batch(network()), rounds=2, out=tmp_path / "out")

    assert sites_by_round(result.history) == ["abc", "abc"]


async def test_one_coordinator_runs_job_after_job(federation):
    await start(federation)
    async with fl.Coordinator(federation.root / HUB, workers=federation.addresses) as coordinator:
        for width in range(1, 9):
            model = network(width)
            assert_plain_mean(model, await coordinator.fit(full_batch(model), dataset="d", rounds=1))


async def test_both_ends_name_both_protocol_versions(either_way, monkeypatch, logs):
    monkeypatch.setattr(Policy, "protocols", (3,))
    monkeypatch.setattr(connection, "__version__", "9.9")
    await either_way.start("abc")

    with pytest.raises(fl.JobError) as failure:
        await either_way.fit(full_batch(network()), join_timeout=3600)

    older, newer = f"protocol 2 (secagg-fl {__version__})", "protocol 3 (secagg-fl 9.9)"
    assert f"a, b, c: it speaks {newer} and the coordinator {older}; upgrade the older" in str(failure.value)
    assert logs.of("a").count(f"it asks for {older}, and this site has {newer}; upgrade the older") == 1


async def test_a_member_is_its_key_whatever_its_address_and_a_fourth_changes_nobodys(federation):
    await start(federation)
    root, config = federation.root, full_batch(network())
    before = {file: file.read_bytes() for file in [*root.glob("*/identity.key"), *root.glob("*/trust/*")]}
    by_address = await federation.fit(config)

    make_members(root, [HUB, *"abcd"])
    await federation.add("d", train_rows("d"))
    names = [address.replace("127.0.0.1", "localhost") for address in federation.addresses]
    async with fl.Coordinator(root / HUB, workers=names) as coordinator:
        by_name = await coordinator.fit(config, dataset="d", rounds=1)

    assert sites_by_round(by_address.history + by_name.history) == ["abc", "abcd"]
    assert len(before) == 4 + 16 and all(file.read_bytes() == data for file, data in before.items())


async def test_a_site_under_two_addresses_is_counted_once(federation):
    await start(federation)
    twice = [*federation.addresses, federation.addresses[0].replace("127.0.0.1", "localhost")]
    model = network()

    async with fl.Coordinator(federation.root / HUB, workers=twice) as coordinator:
        result = await coordinator.fit(full_batch(model), dataset="d", rounds=1)

    (reason,) = result.history[0]["dropped"].values()
    assert "it is a again" in reason
    assert sites_by_round(result.history) == ["abc"]
    assert_plain_mean(model, result)


async def test_an_unknown_site_that_dialled_before_the_job_began_is_reported(federation, logs, capsys):
    make_members(federation.root, [HUB, *"abcd"])
    (federation.root / HUB / "trust" / "d.crt").unlink()
    async with fl.Coordinator(federation.root / HUB, listen="127.0.0.1:0") as coordinator:
        for site in "abcd":
            await federation.add(site, train_rows(site), connect=coordinator.address)
        await until(lambda: "add d.crt to its trust/" in logs.of("d"))
        await coordinator.fit(full_batch(network()), dataset="d", rounds=1)

    assert "turned away a connection from 127.0.0.1: its key is not in trust/" in capsys.readouterr().err


class Strangers(ExitStack):
    """Connections that say nothing, or begin a TLS handshake and stop."""

    def __init__(self):
        super().__init__()
        self._readers = []

    async def connect(self, address, count, source="127.0.0.1"):
        for number in range(count):
            reader, writer = await asyncio.open_connection(*address.split(":"), local_addr=(source, 0))
            self.enter_context(closing(writer)).write(b"\x16\x03\x01" * (number % 2))
            self._readers.append(reader)

    def still_open(self):
        return sum(not reader.at_eof() and not reader.exception() for reader in self._readers)


async def test_idle_connections_past_a_sites_limit_are_closed_and_the_coordinator_gets_in(federation):
    await start(federation, policy={"max_pending_handshakes": 8})
    with Strangers() as strangers:
        await strangers.connect(federation.addresses[0], 50)
        await until(lambda: strangers.still_open() == 8, 20)

        result = await federation.fit(full_batch(network()))

    assert sites_by_round(result.history) == ["abc"]


async def test_idle_connections_do_not_keep_sites_from_a_coordinator(federation):
    make_members(federation.root, [HUB, *"abc"])
    async with fl.Coordinator(federation.root / HUB, listen="127.0.0.1:0") as coordinator:
        with Strangers() as strangers:
            await strangers.connect(coordinator.address, 300)
            await until(lambda: strangers.still_open() == 256, 20)
            for site in "abc":
                await federation.add(site, train_rows(site), connect=coordinator.address)
            result = await coordinator.fit(full_batch(network()), dataset="d", rounds=1)

    assert sites_by_round(result.history) == ["abc"]


async def test_one_hosts_flood_does_not_evict_a_slow_handshake_from_another(relayed):
    await relayed.start("abc", policy={"max_pending_handshakes": 4})
    relay = relayed.relays["a"]
    with Strangers() as strangers:
        try:
            await strangers.connect(relay.target, 1, "127.0.0.2")
        except OSError:
            pytest.skip("this system has only one loopback address")
        relay.delay = 1
        fitting = asyncio.create_task(relayed.fit(full_batch(network())))
        await until(lambda: relay.dials)
        await strangers.connect(relay.target, 30, "127.0.0.2")
        relay.delay = 0
        result = await fitting

    assert sites_by_round(result.history) == ["abc"]
    assert len(relay.dials) <= 2  # the second is for the next job


async def test_an_idle_connection_is_closed_in_the_end(federation, monkeypatch):
    monkeypatch.setattr(listen, "HANDSHAKE_SECONDS", 0.2)
    await start(federation)
    reader, writer = await asyncio.open_connection(*federation.addresses[0].split(":"))

    with closing(writer), suppress(ConnectionResetError):
        assert await asyncio.wait_for(reader.read(), 20) == b""


async def test_a_port_in_use_is_named(federation):
    await start(federation)
    with pytest.raises(fl.SetupError, match="the port is in use"):
        await fl.Coordinator(federation.root / HUB, listen=federation.addresses[0]).__aenter__()
