import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import secagg_fl as fl
from secagg_fl.training.augmentation import augment
from secagg_fl.training.order import BatchOrder
from tests.federation import linear
from tests.strategies import plain
from tests.strategies.plain import DATA, LR, STEPS, assert_close, config, fedavg, mean, mlp, trained, vector


async def test_fedprox_pulls_toward_the_received_weights(four):
    result = await four.fit(config(proximal_mu=0.8), rounds=2)

    x = vector(mlp())
    for _ in range(2):
        x = mean({site: trained(x, site, extra=lambda w, x=x: 0.8 * (w - x)) for site in DATA})
    assert_close(result.model, x)


@pytest.mark.parametrize("settings", [{}, {"workers_per_round": 3, "weighting": "equal"}])
async def test_scaffold_is_option_two_of_karimireddy_et_al(four, settings):
    result = await four.fit(config(scaffold=True), rounds=4, **settings)

    average = (lambda by_site: sum(by_site.values()) / len(by_site)) if settings else mean
    x, c, own = vector(mlp()), 0, dict.fromkeys(DATA, 0)
    for record in result.history:
        ys = {s: trained(x, s, extra=lambda _, shift=c - own[s]: shift) for s in record["workers"]}
        changes = {site: (x - y) / (STEPS * LR) - c for site, y in ys.items()}
        own |= {site: own[site] + change for site, change in changes.items()}
        x, c = average(ys), c + len(ys) / len(DATA) * average(changes)
    assert_close(result.model, x, 1e-5)


async def test_the_rate_follows_the_warm_up_the_decay_and_a_function_of_the_round(four):
    def doubled_in_round_4(number):
        return {"optimizer_args": {"lr": 2 * LR}} if number == 4 else config(lr_decay=0.5)

    result = await four.fit(
        config(lr_decay=0.5), rounds=4, warmup_rounds=1, warmup_lr=0.03, config_for_round=doubled_in_round_4
    )

    x = vector(mlp())
    for lr in (0.03, LR / 2, LR / 4, 2 * LR / 8):
        x = fedavg(x, lr=lr)
    assert_close(result.model, x)
    with pytest.raises(fl.SetupError, match=r"`config_for_round\(1\)`: `scaffold` cannot change"):
        await four.fit(config(), config_for_round=lambda _: {"scaffold": True})


async def test_kept_momentum_goes_on_from_each_sites_own_last_turn(four):
    arguments = {"lr": LR, "momentum": 0.9}
    settings = {"rounds": 4, "workers_per_round": 3, "draw": "permutation"}
    result = await four.fit(config(optimizer_args=arguments, keep_optimizer=True), **settings)

    joint, models = mlp().state_dict(), {site: mlp() for site in DATA}
    optimizers = {site: torch.optim.SGD(models[site].parameters(), **arguments) for site in DATA}
    for record in result.history:
        states = {}
        for site in record["workers"]:
            models[site].load_state_dict(joint)
            states[site] = plain.train_module(models[site], site, optimizers[site])
        joint = {name: mean({site: state[name] for site, state in states.items()}) for name in joint}
    torch.testing.assert_close(result.model.state_dict(), joint, atol=2e-6, rtol=0)


def with_batch_norm():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))


async def test_fedbn_trains_scores_and_delivers_with_each_sites_own_tensors(federation):
    await federation.start({name: (data, data) for name, data in DATA.items()})
    result = await federation.fit(config(with_batch_norm(), keep_local=["1"]), rounds=3)

    models = {site: with_batch_norm() for site in DATA}
    for _ in range(3):
        states = {site: plain.train_module(model, site) for site, model in models.items()}
        joint = {n: mean({s: states[s][n] for s in DATA}) for n in states["a"] if not n.startswith("1.")}
        for model in models.values():
            model.load_state_dict(joint, strict=False)
    torch.testing.assert_close(result.model.state_dict(), with_batch_norm().state_dict() | joint)
    losses = {
        s: functional.cross_entropy(models[s].eval()(x), y)
        for s, (x, y) in ((s, DATA[s].tensors) for s in DATA)
    }
    assert result.history[-1]["test"]["loss"] == pytest.approx(mean(losses).item(), abs=1e-5)
    (delivered,) = (federation.root / "b" / "runs").glob("*/model.safetensors")
    torch.testing.assert_close(load_file(delivered), models["b"].state_dict())
    torch.testing.assert_close(
        fl.load(delivered.parent)(DATA["b"].tensors[0]), models["b"](DATA["b"].tensors[0])
    )


async def test_a_round_that_never_counted_does_not_advance_a_sites_state(federation):
    failures = [2]

    def count_up(model, dataset, task):
        if task.site == "c" and failures == [task.round]:
            raise RuntimeError(failures.pop())
        model.bias.data += 1
        model.weight.data += model.bias[0]

    await federation.start({name: DATA[name] for name in "abc"}, trainers={"up": count_up})
    model = linear()
    nn.init.zeros_(model.bias)
    result = await federation.fit(fl.ModelConfig(model, trainer="up", keep_local="bias"), rounds=3)
    assert not failures
    torch.testing.assert_close(result.model.weight, model.weight + 1 + 2 + 3)


async def test_a_site_that_lost_its_state_says_so_and_is_left_out(four, tmp_path):
    await four.fit(config(keep_local="2"), out=tmp_path / "run")
    shutil.rmtree(tmp_path / "d" / "runs")
    history = (await four.fit(config(keep_local="2"), out=tmp_path / "run", rounds=2)).history
    assert "has lost what it kept" in history[1]["dropped"]["d"]


async def test_a_limit_on_batches_covers_every_row_of_sites_that_take_turns(federation):
    class Noting(list):
        def __getitem__(self, row):
            self.read.append(row)
            return super().__getitem__(row)

    datasets = {name: Noting(zip(*DATA["a"][:8], strict=True)) for name in "abcdef"}
    for dataset in datasets.values():
        dataset.read = []
    await federation.start(datasets)
    for dataset in datasets.values():
        dataset.read.clear()
    settings = {"rounds": 8, "workers_per_round": 3, "draw": "permutation"}
    await federation.fit(config(batch_size=2, max_batches=1), **settings)
    assert all(sorted(dataset.read[-8:]) == list(range(8)) for dataset in datasets.values())


def test_without_shuffling_rows_come_in_order_and_a_short_last_batch_can_be_dropped():
    def batches(rows, **settings):
        return [
            b.tolist() for b in BatchOrder(rows, fl.ModelConfig(linear(), shuffle=False, **settings), 0, 1)
        ]

    assert batches(5, batch_size=2) == [[0, 1], [2, 3], [4]]
    assert batches(5, batch_size=2, drop_last=True) == [[0, 1], [2, 3]]
    assert batches(4, batch_size=2, drop_last=True) == [[0, 1], [2, 3]]
    assert batches(1, batch_size=2, drop_last=True) == [[0]]


def test_each_image_is_flipped_or_not_and_cropped_from_its_padded_self():
    torch.manual_seed(0)
    image = torch.rand(3, 16, 16)
    flips = augment(image.expand(200, -1, -1, -1), ["flip"])
    flipped = sum(torch.equal(one, image.flip(-1)) for one in flips)
    assert 70 < flipped == 200 - sum(torch.equal(one, image) for one in flips) < 130
    padded = functional.pad(image, (2, 2, 2, 2))
    windows = [padded[:, top : top + 16, left : left + 16] for top in range(5) for left in range(5)]
    crops = augment(image.expand(300, -1, -1, -1), ["crop"])
    assert {[torch.equal(one, w) for w in windows].index(True) for one in crops} == set(range(25))


async def test_training_is_augmented_and_scoring_is_not(federation):
    torch.manual_seed(0)
    images = torch.utils.data.TensorDataset(torch.rand(12, 1, 4, 4), torch.arange(12) % 3)
    await federation.start(dict.fromkeys("abc", (images, images)))
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    (record,) = (
        await federation.fit(config(model, optimizer_args={"lr": 0}, augment=["flip", "crop"]))
    ).history
    unchanged = functional.cross_entropy(model(images.tensors[0]), images.tensors[1]).item()
    assert record["test"]["loss"] == pytest.approx(unchanged, abs=1e-6)
    assert record["loss"] != pytest.approx(unchanged, abs=1e-4)
