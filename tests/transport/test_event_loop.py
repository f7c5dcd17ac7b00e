"""A user's program may run on uvloop, as a web server's does. The other tests use asyncio's own loop."""

import asyncio

import pytest

from tests.faults.relayed import assert_plain_mean, full_batch, network, sites_by_round, train_rows
from tests.federation import Federation


@pytest.mark.parametrize("first_words", [b"", b"GET / HTTP/1.1\r\n\r\n", bytes(300_000)], ids=len)
def test_a_listener_hears_a_dialler_that_speaks_at_once_and_bears_strangers(tmp_path, first_words):
    async def fit():
        errors, federation = [], Federation(tmp_path)
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        try:
            await federation.start({site: train_rows(site) for site in "abc"})
            _, stranger = await asyncio.open_connection(*federation.addresses[0].split(":"))
            stranger.write(first_words)
            stranger.close()
            return await federation.fit(full_batch(model), join_timeout=8, rejoin_timeout=0), errors
        finally:
            await federation.close()

    model = network()
    with asyncio.Runner(loop_factory=pytest.importorskip("uvloop").new_event_loop) as runner:
        result, errors = runner.run(fit())
    assert (result.history[0]["workers"], errors) == (list("abc"), [])
    assert_plain_mean(model, result)


async def test_a_listener_that_a_failed_accept_closed_is_opened_again(federation, monkeypatch):
    monkeypatch.setattr("secagg_fl.transport.network._LONGEST_PAUSE", 0.05)
    await federation.start({site: train_rows(site) for site in "abc"})
    loop = asyncio.get_running_loop()
    (listening,) = federation.workers["a"]._network._listener._server.server._sockets
    loop.remove_reader(listening.fileno())
    listening.close()  # as the Proactor loop does
    stop = loop._stop_serving  # which there takes a closed socket too
    monkeypatch.setattr(loop, "_stop_serving", lambda socket: socket is listening or stop(socket))

    assert sites_by_round((await federation.fit(full_batch(network()))).history) == ["abc"]
