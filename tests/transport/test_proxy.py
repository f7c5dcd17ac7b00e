import base64
import logging
import os
import socket

import pytest
from click.testing import CliRunner

import secagg_fl as fl
from secagg_fl.cli import main
from secagg_fl.local import make_members
from secagg_fl.transport.address import parse_dial
from secagg_fl.transport.dial import proxy_for
from tests.faults.processes import until
from tests.faults.relayed import assert_plain_mean, full_batch, network, sites_by_round, train_rows
from tests.federation import HUB
from tests.transport.connect_proxy import PASSWORD, USER, ConnectProxy, inspecting_context

FAR_HUB = "hub.invalid:443"
SECRETS = (PASSWORD[:9], base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()[:20])


@pytest.fixture(autouse=True)
def looked_up(monkeypatch):
    """The names that were dialled directly. None resolves, and the machine's own proxy is unset."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "unused.invalid")  # with none set, macOS and Windows ask the system
    names, resolve = [], socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            names.append(host)
            raise socket.gaierror(socket.EAI_NONAME, "not loopback")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    return names


@pytest.fixture
async def proxy():
    async with ConnectProxy() as made:
        yield made


@pytest.fixture
def assert_no_password(federation, logs, capsys, caplog):
    caplog.set_level(logging.DEBUG)
    logging.getLogger("secagg_fl").setLevel(logging.DEBUG)

    def check(*shown):
        written = [file.read_bytes().decode("latin-1") for file in federation.root.rglob("*.json*")]
        everything = "".join([logs.of(), caplog.text, *capsys.readouterr(), *written, *shown])
        assert not [secret for secret in SECRETS if secret in everything]

    return check


@pytest.mark.parametrize("source", ["setting", "https_proxy", "HTTPS_PROXY", "http_proxy", "all_proxy"])
async def test_sites_dial_out_through_a_proxy(
    federation, proxy, source, monkeypatch, looked_up, assert_no_password
):
    make_members(federation.root, [HUB, *"abc"])
    setting = {"proxy": proxy.url()} if source == "setting" else {}
    monkeypatch.setenv(*(("https_proxy", proxy.url("overruled")) if setting else (source, proxy.url())))
    model = network(16_000)

    async with fl.Coordinator(federation.root / HUB, listen="127.0.0.1:0") as coordinator:
        proxy.routes[FAR_HUB] = coordinator.address
        for site in "abc":
            await federation.add(site, train_rows(site), connect=FAR_HUB, **setting)
        result = await coordinator.fit(full_batch(model), dataset="d", rounds=2, out=federation.root / "out")
        await federation.close()

    assert sites_by_round(result.history) == ["abc", "abc"]
    assert_plain_mean(model, result)
    assert set(proxy.asked) == {FAR_HUB} and not looked_up
    assert_no_password()


@pytest.mark.parametrize("source", ["setting", "environment"])
async def test_the_coordinator_dials_through_a_proxy(federation, proxy, source, monkeypatch, looked_up):
    await federation.start({site: train_rows(site) for site in "abc"})
    proxy.routes = {f"{site}.invalid:443": worker.address for site, worker in federation.workers.items()}
    if source == "environment":
        monkeypatch.setenv("https_proxy", proxy.url().removeprefix("http://"))
    setting = proxy.url() if source == "setting" else None

    async with fl.Coordinator(federation.root / HUB, list(proxy.routes), proxy=setting) as coordinator:
        result = await coordinator.fit(full_batch(network()), dataset="d", rounds=1)

    assert sites_by_round(result.history) == ["abc"]
    assert set(proxy.asked) == set(proxy.routes) and not looked_up


@pytest.mark.parametrize("how", ["false", "no_proxy"])
async def test_the_environments_proxy_can_be_bypassed(federation, proxy, how, monkeypatch, looked_up, logs):
    make_members(federation.root, [HUB, "a"])
    monkeypatch.setenv("https_proxy", proxy.url())
    if how == "no_proxy":
        monkeypatch.setenv("no_proxy", "other.invalid,hub.invalid")

    await federation.add("a", train_rows("a"), connect=FAR_HUB, proxy=False if how == "false" else None)
    await until(lambda: "the host name was not found" in logs.of("a"))
    await federation.close()

    assert set(looked_up) == {"hub.invalid"} and not proxy.asked


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("10.0.0.0/8", ["10.1.2.3:443"], ["11.0.0.1:443", "10.example.org:443", "[fd00::1]:443"]),
        ("a.invalid, 10.1.2.3/16", ["10.1.0.9:1", "a.invalid:1"], ["10.2.0.1:1"]),
        ("fd00::/8,[2001:db8::1]", ["[fd00::1]:443", "[2001:db8:0::1]:1"], ["[2001:db8::2]:1", "10.0.0.1:1"]),
        (
            "*.Example.org",
            ["a.example.org:443", "a.b.example.org.:1"],
            ["badexample.org:1", "example.org.uk:1"],
        ),
        ("*.example.org:8700", ["a.example.org:8700"], ["a.example.org:443"]),
        (".example.org 192.168.*", ["a.example.org:1", "192.168.0.4:1"], ["192.169.0.4:1"]),
        ("a.invalid,*", ["example.org:1", "10.0.0.1:1"], []),
        ("10.0.0.0/99,,/", [], ["10.0.0.1:1"]),
    ],
)
def test_no_proxy_takes_ranges_and_stars(monkeypatch, looked_up, no_proxy, direct, proxied):
    monkeypatch.setenv("https_proxy", url := "http://127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    chosen = {address: proxy_for(parse_dial(address), None) for address in (*direct, *proxied)}
    assert chosen == dict.fromkeys(direct) | dict.fromkeys(proxied, url)
    assert not looked_up


async def test_loopback_never_goes_to_the_environments_proxy(federation, proxy, monkeypatch):
    monkeypatch.setenv("https_proxy", proxy.url())
    await federation.start({site: train_rows(site) for site in "abc"})

    assert sites_by_round((await federation.fit(full_batch(network()))).history) == ["abc"]
    assert not proxy.asked


TROUBLES = {
    "refusal": "refused the connection (HTTP 403); ask for that address to be allowed",
    "wrong password": "did not accept the user name and password (HTTP 407)",
    "no password": "did not accept the user name and password (HTTP 407)",
    "inspection": "inspects TLS; check the address, and ask for it to be exempt",
    "host down": "could not reach it (HTTP 502)",
    "proxy down": "refused the connection; is it running on that port?",
}


@pytest.mark.parametrize("trouble", TROUBLES)
async def test_each_trouble_has_its_own_message_at_either_end(
    federation, proxy, trouble, logs, assert_no_password
):
    make_members(federation.root, [HUB, *"abc"])
    sites = [f"{site}.invalid:443" for site in "abc"]
    url = {"wrong password": proxy.url(PASSWORD + "x"), "no password": f"http://{proxy.address}"}.get(
        trouble, proxy.url()
    )
    if trouble == "inspection":
        proxy.inspects_with = inspecting_context(federation.root, "hub.invalid")
    if trouble != "refusal":
        proxy.routes = dict.fromkeys([FAR_HUB, *sites], proxy.address if proxy.inspects_with else None)
    if trouble == "proxy down":
        await proxy.__aexit__()
    expected = f"the proxy {proxy.address} {TROUBLES[trouble]}"

    await federation.add("a", train_rows("a"), connect=FAR_HUB, proxy=url)
    await until(lambda: "no link to hub" in logs.of("a"))
    patience = 2 if trouble.endswith("down") else 3600  # the others need a person, so it does not wait
    async with fl.Coordinator(federation.root / HUB, sites, proxy=url) as coordinator:
        with pytest.raises(fl.JobError) as failure:
            await coordinator.fit(full_batch(network()), dataset="d", rounds=1, join_timeout=patience)
    await federation.close()

    assert logs.of("a").count(expected) == 1
    assert expected in str(failure.value).partition(", ".join(sites))[2]
    assert_no_password(str(failure.value))


async def test_a_site_gets_through_once_the_proxy_allows_it(federation, proxy, logs):
    make_members(federation.root, [HUB, *"abc"])
    async with fl.Coordinator(federation.root / HUB, listen="127.0.0.1:0") as coordinator:
        for site in "abc":
            await federation.add(site, train_rows(site), connect=FAR_HUB, proxy=proxy.url())
        await until(lambda: "HTTP 403" in logs.of("a"))
        proxy.routes[FAR_HUB] = coordinator.address
        result = await coordinator.fit(full_batch(network()), dataset="d", rounds=1)
        await federation.close()

    assert sites_by_round(result.history) == ["abc"]


MISTAKES = [
    f'proxy = "http://{USER}:{PASSWORD}@127.0.0.1:1"',
    f'proxy = "socks5://{USER}:{SECRETS[0]}@127.0.0.1:1"',
    f'proxy = "http://{USER}:{SECRETS[0]}%ff@127.0.0.1:1"',
    f'proxy = ["http://{USER}:{SECRETS[0]}@127.0.0.1:1"]',
    f"proxy = http://{USER}:{SECRETS[0]}@127.0.0.1:1",
    f'proxi = "http://{USER}:{SECRETS[0]}@127.0.0.1:1"',
    f'proxy = "http://{USER}:{SECRETS[0]}@127.0.0.1:1"',  # the mistake is in another key
]


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_in_a_file_does_not_show_the_password(tmp_path, line):
    make_members(tmp_path, [HUB, "a"])
    file = tmp_path / "a" / "worker.toml"
    file.write_text(f'coordinator = "hub"\nconnect = "{FAR_HUB}"\n{line}\n', encoding="utf-8")
    with pytest.raises(fl.SetupError) as mistake:
        fl.Worker.from_file(file)
    assert SECRETS[0] not in str(mistake.value)
    assert ("`datasets` is empty" in str(mistake.value)) == (line == MISTAKES[-1])

    file = tmp_path / HUB / "job.toml"
    file.write_text(f"{line}\n", encoding="utf-8")
    ended = CliRunner().invoke(main, ["run", str(file)])
    assert ended.exit_code == 2 and SECRETS[0] not in ended.output


async def test_an_unusable_proxy_in_the_environment_is_named_without_its_password(federation, monkeypatch):
    make_members(federation.root, [HUB, "a"])
    monkeypatch.setenv("https_proxy", f"socks5://{USER}:{SECRETS[0]}@127.0.0.1:1")

    with pytest.raises(fl.SetupError, match="the proxy in the environment") as mistake:
        await federation.add("a", train_rows("a"), connect=FAR_HUB)

    assert SECRETS[0] not in str(mistake.value)
