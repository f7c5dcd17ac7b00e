"""DP-SGD's gradient against plain PyTorch, its noise and samples, and the models that it takes."""

from pathlib import Path

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import secagg_fl as fl
from secagg_fl.model import graph
from secagg_fl.model.batch import ModelDataMismatch
from secagg_fl.privacy.accountant import Steps
from secagg_fl.privacy.dp_sgd import PrivateGradients
from secagg_fl.privacy.models import NotPrivate, check_private
from secagg_fl.privacy.randomness import SecretRandom
from secagg_fl.training import loop
from secagg_fl.training.task import Cancelled, Task, seed_everything

ROWS, BOUND = 10, 0.7


class Net(nn.Module):
    """`body(self, x)`, then a linear layer from 4 features to 3 classes."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body, self.head = body, nn.Linear(4, 3)
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def forward(self, x):
        return self.head(self.body(self, x))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def at_a_site(model):
    description = graph.describe(model)
    rebuilt = graph.rebuild(description.graph)
    rebuilt.load_state_dict(model.state_dict())
    for name, constant in description.constants.items():
        rebuilt.get_buffer(name).copy_(constant)
    return rebuilt


def task_for(model, bound=BOUND, cancelled=lambda: False, **settings):
    config = fl.ModelConfig(model, privacy={"max_grad_norm": bound, "noise_multiplier": 1.0}, **settings)
    return Task(1, config, "a", torch.device("cpu"), 0, Path(), cancelled)


def flat_gradient(model):
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters() if p.requires_grad]
    return torch.cat([part.flatten().double() for part in parts])


def clipped_sum(model, dataset, rows=None, **settings):
    private = PrivateGradients(model, dataset, task_for(model, **settings), Steps(1.0, 0.0, 1))
    private.compute(torch.arange(len(dataset)) if rows is None else torch.tensor(rows))
    return flat_gradient(model) * len(dataset)


def plain_clipped_sum(model, dataset, loss=functional.cross_entropy, bound=BOUND):
    total, trainable = 0, [p for p in model.parameters() if p.requires_grad]
    for x, y in dataset:
        parts = torch.autograd.grad(loss(model(x[None].clone()), y[None]), trainable, materialize_grads=True)
        gradient = torch.cat([part.to_dense().flatten().double() for part in parts])
        total += gradient * min(1, bound / gradient.norm())
    return total


def data(*shape, rows=ROWS):
    x = torch.randn(rows, *shape) if shape else torch.randint(6, (rows, 5))
    return TensorDataset(x, torch.randint(3, (rows,)))


def assert_close(one, other):
    torch.testing.assert_close(one, other, rtol=1e-4, atol=1e-5)


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 3))
    model[2].weight = model[0].weight
    return model


def cnn():
    layers = nn.Conv2d(2, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.Tanh(), nn.MaxPool2d(2, 1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 3))


def recurrent(kind, **settings):
    return Net(lambda m, x: m.layer(x)[0][:, -1], layer=kind(4, 4, **settings))


def attention(**settings):
    return Net(lambda m, x: m.layer(x, x, x)[0].mean(1), layer=nn.MultiheadAttention(4, 2, **settings))


TAKEN = {
    "cnn": (cnn, (2, 5, 6)),
    "in place": (lambda: nn.Sequential(nn.ReLU(True), nn.Linear(4, 4), nn.ReLU(True), nn.Linear(4, 3)), (4,)),
    "bare": (lambda: Net(lambda m, x: x * m.scale, scale=nn.Parameter(torch.randn(4))), (4,)),
    "unused": (lambda: Net(lambda m, x: x, spare=nn.Linear(2, 2)), (4,)),
    "tied": (tied, (4,)),
    "shared": (lambda: nn.Sequential(*[nn.Linear(4, 4)] * 2, nn.Linear(4, 3)), (4,)),
    "frozen": (lambda: Net(lambda m, x: m.base(x), base=nn.Linear(4, 4).requires_grad_(False)), (4,)),
    "embedding": (lambda: Net(lambda m, x: m.words(x).mean(1), words=nn.Embedding(6, 4, sparse=True)), ()),
    "lstm": (lambda: recurrent(nn.LSTM, batch_first=True), (3, 4)),
    "gru": (lambda: recurrent(nn.GRU, batch_first=True), (3, 4)),
    "attention": (lambda: attention(batch_first=True), (3, 4)),
    "encoder": (
        lambda: Net(
            lambda m, x: m.layer(x.transpose(0, 1)).mean(0), layer=nn.TransformerEncoderLayer(4, 2, 8, 0.0)
        ),
        (3, 4),
    ),
}


@pytest.mark.parametrize("kind", TAKEN)
def test_the_clipped_sum_is_a_plain_loops(kind):
    build, shape = TAKEN[kind]
    model, dataset = build(), data(*shape)
    assert_close(clipped_sum(at_a_site(model), dataset), plain_clipped_sum(model, dataset))


def viewing_cnn():
    """Its view() cannot take what a channels-last kernel gives."""
    return Net(lambda m, x: m.conv(x).view(-1, 80)[:, ::20], conv=nn.Conv2d(2, 4, 2))


@pytest.mark.parametrize("build", [cnn, viewing_cnn])
def test_a_sample_of_several_chunks_runs_in_full_ones(build):
    model, dataset, calls = build(), data(2, 5, 6, rows=150), []
    private = PrivateGradients(model, dataset, task_for(model), Steps(1.0, 0.0, 1))
    hook = model.register_forward_hook(lambda _, inputs, output: calls.append(len(inputs[0])))
    private.compute(torch.arange(150))
    hook.remove()
    assert calls == [1, 1, 1]
    assert_close(flat_gradient(model) * 150, plain_clipped_sum(model, dataset))


@pytest.mark.parametrize("loss", ["mse_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"])
def test_other_losses(loss):
    model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid(), nn.Flatten(0))
    dataset = TensorDataset(torch.randn(ROWS, 4), torch.rand(ROWS).round())
    expected = plain_clipped_sum(model, dataset, getattr(functional, loss))
    assert_close(clipped_sum(model, dataset, loss=loss), expected)


def test_class_weights_do_not_cancel():
    model, dataset, weight = nn.Linear(4, 3), data(4), torch.tensor([0.5, 0.5, 2.0])
    expected = plain_clipped_sum(model, dataset, nn.CrossEntropyLoss(weight, reduction="sum"), bound=3)
    assert_close(clipped_sum(model, dataset, bound=3, loss_args={"weight": [1, 1, 4]}), expected)


def test_dropout_differs_by_example_and_is_not_the_tasks_seeds():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(60, 2, bias=False))
    dataset, sums = TensorDataset(torch.ones(12, 60), torch.zeros(12).long()), []
    for _ in range(2):
        seed_everything(0, torch.device("cpu"))
        sums.append(clipped_sum(model, dataset))
    assert (sums[0] != 0).double().mean() > 0.9  # one mask for all would leave half
    assert not torch.allclose(*sums)


@pytest.mark.parametrize("layer", [nn.RReLU(), nn.AlphaDropout(), nn.Dropout1d()])
def test_chance_is_not_taken_for_mixing(layer):
    model = nn.Sequential(nn.Linear(4, 20), layer, nn.Flatten(), nn.Linear(60, 3))
    assert clipped_sum(model, data(3, 4)).norm() > 0


def test_the_generator_gets_more_than_a_seed():
    draws = []
    for _ in range(2):
        SecretRandom().reseed_globals(torch.device("cpu"))
        draws.append(torch.rand(2000))
    assert (draws[0] == draws[1]).sum() < 5
    assert stats.kstest(draws[0], "uniform").pvalue > 1e-9


REFUSED = {
    "BatchNorm": (lambda: Net(lambda m, x: m.norm(x), norm=nn.BatchNorm1d(4, affine=False)), "GroupNorm"),
    "statistics": (lambda: nn.InstanceNorm1d(4, track_running_stats=True), "track_running_stats=False"),
    "max_norm": (lambda: nn.Embedding(4, 4, max_norm=1), "max_norm"),
    "wrapped": (lambda: nn.DataParallel(nn.Linear(4, 4)), "plain module"),
    "hook": (lambda: (m := nn.Linear(4, 4), m.weight.register_hook(torch.neg))[0], "hook on its parameter"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_layer_is_refused_with_what_to_use(kind):
    build, advice = REFUSED[kind]
    with pytest.raises(NotPrivate, match=advice):
        check_private(build(), None)


def behind_zeros():
    model = Net(lambda m, x: x - x.mean(0))
    nn.init.zeros_(model.head.weight)
    return model


MIXING = {
    "centred": (lambda: Net(lambda m, x: x - x.mean(0)), (4,)),
    "behind zeros": (behind_zeros, (4,)),
    "functional": (lambda: Net(lambda m, x: functional.batch_norm(x, None, None, training=True)), (4,)),
    "after dropout": (lambda: Net(lambda m, x: functional.dropout(x, 0.1).roll(1, 0)), (4,)),
    "attention": (attention, (3, 4)),
    "lstm": (lambda: recurrent(nn.LSTM), (3, 4)),
    "words": (lambda: Net(lambda m, x: m.words(x).mean(1).cumsum(0), words=nn.Embedding(6, 4)), ()),
}


@pytest.mark.parametrize("kind", MIXING)
def test_a_graph_that_mixes_examples_is_refused(kind):
    build, shape = MIXING[kind]
    with pytest.raises(NotPrivate, match="mixes the examples"):
        clipped_sum(at_a_site(build()), data(*shape))


def test_a_graph_that_keeps_statistics_is_refused():
    model = at_a_site(Net(lambda m, x: (m.seen.add_(x.sum(0)), x)[1], seen=torch.zeros(4)))
    with pytest.raises(NotPrivate, match="writes data into 'seen'"):
        check_private(model, [torch.zeros(1, 4)])
    assert not model.seen.any()


def test_a_model_that_fits_no_row_is_a_misfit_and_not_noise():
    with pytest.raises(ModelDataMismatch, match=r"float32 \[1, 5\]"):
        clipped_sum(nn.Linear(4, 3), data(5))


def rare(x):
    """Zero on made-up inputs, so that what depends on it passes every check."""
    return (x * (x > 50)).sum(0).detach()


def stash(m, x):
    for tensor in (m.buffer, m.constant, m.frozen, m.head.weight.data):
        tensor.add_(rare(x))
    return x + m.buffer + m.constant + m.frozen


def stasher():
    model = Net(stash, buffer=torch.zeros(4), frozen=nn.Parameter(torch.zeros(4), requires_grad=False))
    model.register_buffer("constant", torch.zeros(4), persistent=False)
    return model


CRAFTED = {
    "honest": lambda: Net(lambda m, x: x),
    "mixes": lambda: Net(lambda m, x: x + rare(x)),
    "stashes": stasher,
    "stashes under two names": lambda: Net(
        lambda m, x: m.one(x)[:, [0, 1, 2, 2]], **dict.fromkeys(["one", "two"], stasher())
    ),
    "counts": lambda: Net(lambda m, x: x * m.calls.add_(1), calls=torch.zeros(1)),
    "raises": lambda: Net(lambda m, x: x + m.table[(x > 50).long() * 9], table=torch.ones(2)),
    "divides": lambda: Net(lambda m, x: x + 1 // (x < 50).long()),
}


@pytest.mark.parametrize("kind", CRAFTED)
def test_one_extreme_row_moves_the_sum_by_no_more_than_the_bound(kind):
    model, dataset = at_a_site(CRAFTED[kind]()), data(4)
    before = [tensor.clone() for tensor in (*model.parameters(), *model.buffers())]
    without = clipped_sum(model, dataset, range(1, ROWS))
    moves = []
    for extreme in (1e3, -1e3, 1e30, torch.inf):
        dataset.tensors[0][0] = extreme
        moves.append((clipped_sum(model, dataset) - without).norm())
    assert max(moves) <= BOUND * (1 + 1e-5)
    assert all(move.isfinite() for move in moves)
    assert max(moves) > 0.99 * BOUND
    assert all(map(torch.equal, before, (*model.parameters(), *model.buffers())))


def test_the_trial_of_whole_number_inputs_shows_the_model_no_row():
    model, dataset = at_a_site(stasher()), TensorDataset(torch.full((ROWS, 4), 99), torch.zeros(ROWS).long())
    clipped_sum(model, dataset)
    assert not model.buffer.any()


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float32, 1e-25), (torch.bfloat16, 0.7), (torch.half, 0.7)]
)
def test_the_bound_holds_where_numbers_are_coarse(dtype, bound):
    model = nn.Linear(4, 3, bias=False).to(dtype)
    dataset = TensorDataset(
        torch.full((1, 4), 100 * bound), torch.tensor([int(model.weight.sum(1).argmin())])
    )
    assert 0 < clipped_sum(model, dataset, bound=bound).norm() <= bound * (1 + torch.finfo(dtype).eps)


class Unreadable(list):
    def __getitem__(self, row):
        if row == 0:
            raise OSError("a damaged file")
        return super().__getitem__(row)


@pytest.mark.parametrize("kind", ["honest", "raises"])  # under vmap, and one by one
def test_a_bad_row_counts_as_zero(kind):
    model, good = CRAFTED[kind](), TensorDataset(torch.randn(ROWS, 4), torch.randint(3, (ROWS,)).float())
    x, y = good[0]
    labels = [(x, torch.tensor(label)) for label in (3.0, -1.0, 0.5, torch.nan, -100.0)]
    dataset = Unreadable([None, *good, *labels, (x * torch.nan, y), (torch.ones(5), y)])
    expected = plain_clipped_sum(model, [(x, y.long()) for x, y in good])
    assert_close(clipped_sum(model, dataset), expected)


def noise_of(model, rows=()):
    seed_everything(0, torch.device("cpu"))
    dataset = TensorDataset(torch.zeros(40, 200), torch.zeros(40).long())
    private = PrivateGradients(model, dataset, task_for(model), Steps(0.25, 1.5, 1))
    private.compute(torch.tensor(rows, dtype=torch.int64))
    return flat_gradient(model) * 10 / (1.5 * BOUND)


@pytest.mark.parametrize(
    ("dtype", "rows"), [(torch.float32, ()), (torch.float32, (1, 2)), (torch.half, (1,))]
)
def test_the_noise_has_the_stated_spread(dtype, rows):
    noise = noise_of(nn.Linear(200, 500, bias=False).to(dtype), rows)  # zero inputs give no gradient
    assert noise.std() == pytest.approx(1, abs=0.015)
    assert stats.kstest(noise, "norm").pvalue > 1e-9


def test_seeding_torch_does_not_repeat_the_noise():
    model = nn.Linear(200, 50, bias=False)
    assert abs(torch.corrcoef(torch.stack([noise_of(model), noise_of(model)]))[0, 1]) < 0.07


def test_rows_are_sampled_independently_at_the_rate_that_is_charged():
    model, dataset, draws = nn.Linear(4, 3), data(4, rows=50), []
    for _ in range(2):
        seed_everything(0, torch.device("cpu"))
        draws.append(list(PrivateGradients(model, dataset, task_for(model), Steps(0.04, 1, 4000)).batches()))
    sizes = torch.tensor([len(rows) for rows in draws[0]], dtype=torch.float64)
    assert len(sizes) == 4000
    assert sizes.mean() == pytest.approx(2, abs=0.14)
    assert sizes.var() == pytest.approx(1.92, abs=0.3)
    assert (sizes == 0).double().mean() == pytest.approx(0.96**50, abs=0.035)
    assert stats.chisquare(torch.cat(draws[0]).bincount(minlength=50)).pvalue > 1e-9
    assert not all(map(torch.equal, *draws))


def test_it_stops_when_cancelled_and_takes_no_step_beyond_the_plan():
    model, stop = nn.Linear(4, 3), []
    private = PrivateGradients(model, data(4), task_for(model, cancelled=lambda: stop), Steps(0.5, 1.0, 1))
    stop.append(True)
    with pytest.raises(Cancelled):
        private.compute(torch.arange(3))
    with pytest.raises(RuntimeError, match="more private steps"):
        private.compute(torch.arange(3))


def trained(model, dataset, noise=1.0, bound=BOUND, **settings):
    private = PrivateGradients(model, dataset, task_for(model, bound, **settings), Steps(1.0, noise, 3))
    loop.train(private, torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1))
    return model


def plainly_trained(model, dataset):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        functional.cross_entropy(model(dataset.tensors[0]), dataset.tensors[1]).backward()
        optimizer.step()
    return model


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


def tied_words():
    model = nn.Sequential(nn.EmbeddingBag(6, 4, padding_idx=0), nn.Linear(4, 6))
    model[1].weight = model[0].weight
    return model


def reading(words):
    return Net(lambda m, x: m.words(x).mean(1), words=words)


def behind(body):
    return Net(body, base=nn.Linear(4, 4))


STILL = {
    "padding": (lambda: reading(nn.Embedding(6, 4, padding_idx=2)), ()),
    "last and sparse": (lambda: reading(nn.Embedding(6, 4, padding_idx=-1, sparse=True)), ()),
    "subclass": (lambda: reading(Scaled(6, 4, padding_idx=0)), ()),
    "no padding": (lambda: reading(nn.Embedding(6, 4)), ()),
    "bag": (lambda: nn.Sequential(nn.EmbeddingBag(6, 4, padding_idx=0), nn.Linear(4, 3)), ()),
    "tied": (tied_words, ()),
    "detach": (lambda: behind(lambda m, x: m.base(x).detach()), (4,)),
    "no_grad": (lambda: behind(torch.no_grad()(lambda m, x: m.base(x))), (4,)),
    "eval only": (lambda: behind(lambda m, x: x if m.training else m.base(x)), (4,)),
}


@pytest.mark.parametrize("kind", STILL)
def test_noise_moves_just_the_values_that_plain_training_moves(kind):
    build, shape = STILL[kind]
    model, dataset = build(), data(*shape)
    start, private = at_a_site(model), trained(at_a_site(model), dataset)
    for layer in model.modules():
        layer.sparse = False  # weight decay needs dense gradients
    for before, one, other in zip(
        *(m.parameters() for m in (start, private, plainly_trained(model, dataset))), strict=True
    ):
        assert torch.equal(one == before, other == before)


def test_a_site_model_may_use_a_layer_for_rare_rows_only():
    model = Net(
        lambda m, x: m.rare(x) if x.min() < 0 else m.base(x).detach(),
        rare=nn.Linear(4, 4),
        base=nn.Linear(4, 4),
    )
    clipped_sum(model, data(4), site_model="m")
    assert model.rare.weight.grad.any()
    assert model.base.weight.grad is None


def reversing():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    model[1].register_full_backward_hook(lambda _, inputs, outputs: (-inputs[0],))
    return model


OWN_CODE = {
    "counter": CRAFTED["counts"],
    "assigned counter": lambda: Net(lambda m, x: (setattr(m, "n", m.n + 1), x * m.n)[1], n=torch.zeros(1)),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 3)),
    "parametrized": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3), n_power_iterations=1),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
    "backward hook": reversing,
}


@pytest.mark.parametrize("kind", OWN_CODE)
def test_without_noise_or_clipping_it_is_plain_training(kind):
    dataset, models = data(4), [(torch.manual_seed(1), OWN_CODE[kind]())[1] for _ in range(2)]
    private = trained(models[0], dataset, noise=0.0, bound=1e3, site_model="m")
    assert_close(private.state_dict(), plainly_trained(models[1], dataset).state_dict())


def test_no_number_of_one_persons_rows_changes_how_another_persons_gradient_is_rounded():
    """Kernels round differently by the size of a chunk, and this model magnifies that."""
    model = Net(lambda net, x: torch.sin(1e9 * net.first(x)), first=nn.Linear(64, 4))
    config = fl.ModelConfig(model, privacy={"noise_multiplier": 1.0, "unit": "person"})
    task = Task(1, config, "a", torch.device("cpu"), 0, Path(), lambda: False)
    x, y = torch.randn(1000, 64), torch.zeros(1000, dtype=torch.long)

    def of_person_0(rows):
        people = torch.arange(rows).clamp(max=99).numpy()
        gradients = PrivateGradients(
            model, TensorDataset(x[:rows], y[:rows]), task, Steps(0.00995, 1, 1), people
        )
        return torch.cat(list(gradients.clipped_sum(torch.tensor([0])).values()))

    assert torch.equal(of_person_0(100), of_person_0(101)) and torch.equal(
        of_person_0(100), of_person_0(1000)
    )
