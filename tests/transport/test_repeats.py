"""A table's preprocessing crosses each link once."""

import numpy as np
import pytest
import torch

import secagg_fl as fl
from secagg_fl.coordinator.federation.sites import RemoteSite
from secagg_fl.transport.messages import RunTask, Unreadable, decode
from secagg_fl.transport.repeats import RepeatedPart

COLUMNS = 20


def test_each_task_arrives_with_the_digest_that_it_had():
    sender, site, sizes = RepeatedPart(), RepeatedPart(), []
    for body, keep in [
        (b"1AAA", (1, 4)),
        (b"22AAA.", (2, 5)),
        (b"3", None),
        (b"4AAA", (1, 4)),
        (b"5BBB", (1, 4)),
    ]:
        task = RunTask(kind="train", body=body, blobs=(), keep=keep)
        sent = decode(sender.take_out(task).encode(), RunTask)
        sizes.append(len(sent.body))
        assert site.put_back(sent).digest() == task.digest()
    assert sizes == [4, 3, 1, 1, 4]
    with pytest.raises(Unreadable, match="never sent"):
        RepeatedPart().put_back(sender.take_out(task))


async def test_it_is_sent_again_only_on_a_new_link_or_to_an_older_site(federation, monkeypatch):
    tables, send, sent = {}, RemoteSite._send, []
    for seed, name in enumerate("abc"):
        values = np.random.default_rng(seed).normal(size=(20, COLUMNS))
        values[:, 0] = values[:, 1] > 0
        header = ",".join(f"gene{number}" for number in range(COLUMNS))
        np.savetxt(file := federation.root / f"{name}.csv", values, "%.3f", ",", header=header, comments="")
        tables[name] = {"train": file, "test": file, "label": "gene0"}
    await federation.start(tables)

    async def noting(site, request, *blobs):
        if b"recipe" in request and b"gene19" in request:
            sent.append(site)
        await send(site, request, *blobs)

    def cut_link(record):
        if record["round"] == 2:
            next(site for site in sent if site.name == "a").link.close()

    monkeypatch.setattr(RemoteSite, "_send", noting)
    result = await federation.fit(fl.ModelConfig("linear"), rounds=4, on_round=cut_link)
    assert sorted(site.name for site in sent) == ["a", "a", "b", "c"]

    sent.clear()
    monkeypatch.setattr(RemoteSite, "is_older_than", lambda site, *_: site.name == "c")
    mixed = await federation.fit(fl.ModelConfig("linear"), rounds=4)
    names = [site.name for site in sent]
    assert names.count("a") == 1 and names.count("c") > 8
    torch.testing.assert_close(mixed.model.state_dict(), result.model.state_dict(), atol=0, rtol=0)
