"""The Dice and focal losses against MONAI's, and the pooled Dice and IoU against scikit-learn."""

import pytest
import torch
from sklearn.metrics import f1_score, jaccard_score
from torch import nn
from torch.utils.data import TensorDataset

import secagg_fl as fl
from secagg_fl.model.config import loss_of

SOFTMAX = {"softmax": True, "to_onehot_y": True}
FOCAL = {"use_softmax": True, "to_onehot_y": True}
DICE_KEYS = [
    {},
    {"include_background": False, "batch": True},
    {"squared_pred": True, "smooth_nr": 0, "smooth_dr": 0.1},
    {"jaccard": True},
]
# Ours, its arguments, the channels, then MONAI's class and its further arguments.
CASES = [
    *(("dice", keys, 3, "DiceLoss", SOFTMAX) for keys in [*DICE_KEYS, {"ignore_index": 255}]),
    *(
        ("dice_ce", keys, 3, "DiceCELoss", SOFTMAX)
        for keys in [*DICE_KEYS, {"lambda_dice": 0.5, "lambda_ce": 2}]
    ),
    *(
        (ours, {}, 1, theirs, {"sigmoid": True})
        for ours, theirs in [("dice", "DiceLoss"), ("dice_ce", "DiceCELoss")]
    ),
    ("dice", {"sigmoid": True}, 3, "DiceLoss", {}),
    ("dice_ce", {"sigmoid": True}, 3, "DiceCELoss", {}),
    *(
        ("focal", keys, 3, "FocalLoss", FOCAL)
        for keys in [{}, {"gamma": 0.5, "alpha": 0.25}, {"ignore_index": 255}]
    ),
    ("focal", {"alpha": 0.25}, 1, "FocalLoss", {}),
    ("focal", {"sigmoid": True, "gamma": 1.5}, 3, "FocalLoss", {}),
]


@pytest.mark.slow
@pytest.mark.parametrize("size", [(7,), (5, 6), (4, 5, 6)])
@pytest.mark.parametrize(("name", "keys", "channels", "class_name", "more"), CASES)
def test_it_equals_monai_in_value_and_gradient(name, keys, channels, class_name, more, size):
    losses = pytest.importorskip("monai.losses")
    torch.manual_seed(0)
    scores = torch.randn(2, channels, *size, requires_grad=True)
    labels = torch.randint(max(channels, 2), (2, 1, *size), dtype=torch.uint8)
    if keys.get("sigmoid"):
        labels = torch.randint(2, scores.shape, dtype=torch.uint8)
    if "ignore_index" in keys:
        labels[0, 0, :2] = 255
    theirs = {key: value for key, value in keys.items() if (name, key) != ("focal", "sigmoid")}
    expected = getattr(losses, class_name)(**theirs, **more)(scores, labels.float())
    for stored in (labels, labels.squeeze(1)):
        loss = loss_of(fl.ModelConfig(nn.Identity(), loss=name, loss_args=keys)).for_scores(scores)
        actual = loss.of(*loss.align(scores, stored))
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(v, scores, retain_graph=True) for v in (actual, expected))
        )


@pytest.mark.parametrize(
    ("loss", "channels"), [("dice", 3), ("dice_ce", 1), ("cross_entropy", 3), ("focal", 3)]
)
async def test_dice_and_iou_are_those_of_the_pooled_pixels(federation, loss, channels):
    torch.manual_seed(0)
    images, model = torch.randn(18, 1, 6, 7), nn.Conv2d(1, channels, 3, padding=1)
    masks = (images[:, 0] > 0).to(torch.uint8) + (images[:, 0] > 1) * (channels > 1)
    keys = {"ignore_index": 255} if channels > 1 else {}
    if keys:
        masks[:, 0] = 255
    parts = map(TensorDataset, images.split([3, 5, 10]), masks.split([3, 5, 10]))
    await federation.start({name: (part, part) for name, part in zip("abc", parts, strict=True)})

    config = fl.ModelConfig(model, loss=loss, loss_args=keys, batch_size=2, optimizer_args={"lr": 1})
    result = await federation.fit(config, rounds=2)

    scores, kept = result.model(images), masks != 255
    guesses = (scores.argmax(1) if channels > 1 else (scores[:, 0] > 0).long())[kept]
    test = result.history[-1]["test"]
    for name, metric in (("dice", f1_score), ("iou", jaccard_score)):
        expected = metric(masks[kept], guesses, average=None)
        assert [test[f"{name}_{n}"] for n in range(len(expected))] == pytest.approx(list(expected))
        assert test[name] == pytest.approx(expected[1:].mean())
    assert test["loss"] < result.history[0]["test"]["loss"] and "warnings" not in result.history[0]


@pytest.mark.slow
async def test_monais_own_dice_loss_points_to_the_built_in_one(federation):
    loss = pytest.importorskip("monai.losses").DiceCELoss(**SOFTMAX)
    await federation.start({name: TensorDataset(torch.ones(4, 1, 5), torch.ones(4, 1, 5)) for name in "abc"})
    with pytest.raises(fl.SetupError, match='"dice_ce", which equal'):
        await federation.fit(fl.ModelConfig(nn.Conv1d(1, 3, 1), loss=loss))
