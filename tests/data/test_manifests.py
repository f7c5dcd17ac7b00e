"""Images that a table lists: their labels and masks, and NIfTI and DICOM."""

import asyncio
import copy
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import secagg_fl as fl
from secagg_fl.data.datasets import load
from secagg_fl.data.images.decoding import read_image
from secagg_fl.data.inputs import read_inputs, read_labelled
from secagg_fl.data.options import DataOptions
from secagg_fl.data.preprocessing import SchemaMismatch
from secagg_fl.queries.statistics import pooled_statistics
from tests.cli.commands import cli
from tests.data.samples import config, images
from tests.data.sites import Sum, preprocessing_of

nibabel, pydicom = pytest.importorskip("nibabel"), pytest.importorskip("pydicom")

# Hounsfield units, from feet to head, front to back, and right to left.
CT = np.random.default_rng(0).integers(-500, 500, (4, 6, 8)) * 2
WINDOW = (-160, 240)
WINDOWED = torch.tensor((CT.clip(*WINDOW) + 160) / 400, dtype=torch.float32)
LPS = np.diag([-0.5, -0.7, 3, 1])


def listing(folder, name="list.csv", **columns):
    pd.DataFrame(columns).to_csv(folder / name, index=False)
    return {"train": str(folder / name), "image": "path"}


def read(keys, **more):
    return load({**keys, **more}, Path(), "d")


def write_nifti(file, values, axes="LPS", affine=LPS, dtype=np.int16, rescale=None):
    image = nibabel.Nifti1Image(values.T.astype(dtype), affine)
    turn = nibabel.orientations
    image = image.as_reoriented(turn.ornt_transform(turn.axcodes2ornt("LPS"), turn.axcodes2ornt(axes)))
    if rescale:
        image.header.set_slope_inter(*rescale)
    nibabel.save(image, file)
    return file


def write_dicom(file, values, place=0, photometric="MONOCHROME2", **tags):
    data = pydicom.Dataset()
    data.SOPClassUID, data.SeriesInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    data.RescaleSlope, data.RescaleIntercept, data.PixelSpacing = 2, -1024, [0.7, 0.5]
    data.ImageOrientationPatient, data.ImagePositionPatient = [1, 0, 0, 0, 1, 0], [0, 0, 3 * place]
    data.set_pixel_data(((values + 1024) // 2).astype(np.uint16), photometric, 12)
    data.update(tags)
    file.parent.mkdir(exist_ok=True)
    data.save_as(file, enforce_file_format=True)
    return file


def write_series(folder, values):
    for name, place in zip(("IM1", "IM2", "IM10", "IM3"), (2, 0, 3, 1), strict=True):
        write_dicom(folder / name, values[place], place)
    return folder


def test_a_manifest_gives_the_examples_and_the_split_of_a_folder(tmp_path):
    folder = read(images(pets := tmp_path / "pets", cat=9, dog=9), test_fraction=0.3)
    names = sorted(file.relative_to(pets).as_posix() for file in pets.rglob("*.png"))
    paths = [f".\\{name}".replace("/", "\\") for name in names]
    keys = listing(pets, path=paths, kind=[name[:3] for name in names], mrn=range(18))
    listed = read(keys, label="kind", test_fraction=0.3)
    preprocessing = preprocessing_of(folder, listed, picture_size=4)
    for first, second in zip(folder.prepared(preprocessing), listed.prepared(preprocessing), strict=True):
        assert len(first) == len(second) > 0
        torch.testing.assert_close(list(first), list(second), rtol=0, atol=0)
    inputs = read_inputs(preprocessing, keys["train"], image="path")
    assert inputs.labels_of_rows["file"] == names and inputs.labels_of_rows["mrn"] == [*map(str, range(18))]
    assert len(read_labelled(preprocessing, {"test": keys["train"], "image": "path"})) == 18
    with pytest.raises(fl.SetupError, match="If it lists them, set `image`"):
        read_inputs(preprocessing, keys["train"])


def test_one_patients_images_stay_on_one_side_and_faults_are_counted(tmp_path):
    images(tmp_path, cat=30)
    (tmp_path / "cat/cat-0.png").rename(tmp_path / "cat/two  spaces.png")
    paths = ["cat/two  spaces.png", *(f"cat/cat-{n}.png" for n in range(1, 32))]
    keys = listing(tmp_path, path=paths, y=[0, 1] * 15 + [1, None], patient=np.arange(32) // 3)
    splits = read(keys, label="y", group="patient", test_fraction=0.5)
    train, test = ({paths.index(name) // 3 for name in rows.origins} for rows in splits)
    assert train and test and sorted([*train, *test]) == list(range(10))
    assert splits.left_out["train"] == {"empty": 0, "no_label": 1, "unreadable": 1}
    assert "line 32: " in splits.notes[1] and "cat-30.png: it does not exist" in splits.notes[1]


@pytest.mark.parametrize(
    ("columns", "keys", "cause"),
    [
        ({"path": ["a.png", "./a.png"]}, {"label": "y"}, 'line 3 lists "a.png" again'),
        ({"path": ["a.png", ""]}, {"label": "y"}, "line 3 has no `path`"),
        ({}, {"label": "y"}, "lists no image to use .*does not exist"),
        (
            {"z": ["yes", "maybe"]},
            {"labels": ["y", "z"]},
            'line 3: `z` is one of several `labels`, but holds "maybe"',
        ),
        ({}, {"label": "y", "mask": "z"}, "only one of"),
        ({}, {"label": "y", "image": "file"}, "lacks `file`"),
        ({}, {"mask": "y", "image": None}, "name their column in `image`"),
        ({}, {}, "`d.label` is missing"),
    ],
)
def test_mistakes(tmp_path, columns, keys, cause):
    with pytest.raises(fl.SetupError, match=cause):
        read(listing(tmp_path, **{"path": ["a.png", "b.png"], "y": [0, 1], **columns}), **keys)


def test_a_volume_is_the_same_however_it_is_stored(tmp_path):
    sagittal = tmp_path / "sagittal"
    for x in range(8):  # its rows run from front to back, and its columns from head to feet
        place = {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1], "ImagePositionPatient": [0.5 * x, 0, 9]}
        write_dicom(sagittal / f"{x}.dcm", CT[::-1, :, x], PixelSpacing=[3, 0.7], **place)
    for file in (
        write_nifti(tmp_path / "a.nii", CT),
        write_nifti(tmp_path / "b.nii.gz", CT, "RAS", dtype=np.float32),
        write_nifti(tmp_path / "c.nii.gz", (CT + 1024) // 2, "IRP", dtype=np.uint16, rescale=(2, -1024)),
        write_series(tmp_path / "axial", CT),
        sagittal,
    ):
        torch.testing.assert_close(read_image(file, (1, 4, 6, 8), WINDOW), WINDOWED[None])
    mean = read_image(sagittal, (3, 1, 1, 1), WINDOW)
    assert mean.shape == (3, 1, 1, 1) and mean[0].item() == pytest.approx(WINDOWED.mean().item(), abs=0.05)


def test_a_slice_is_rescaled_before_the_window(tmp_path):
    for file in (write_dicom(tmp_path / "IM1", CT[0]), write_nifti(tmp_path / "a.nii", CT[:1], "RAS")):
        torch.testing.assert_close(read_image(file, (1, 6, 8), WINDOW), WINDOWED[:1])
    inverted = write_dicom(tmp_path / "x.dcm", CT[0], photometric="MONOCHROME1")
    torch.testing.assert_close(read_image(inverted, (1, 6, 8), WINDOW), 1 - WINDOWED[:1])


def test_a_folder_of_classes_may_hold_dicom_and_is_warned_without_a_window(tmp_path):
    for place, name in enumerate(["ill/1", "ill/2.dcm", "well/3"]):
        write_dicom(tmp_path / name, CT[place])
    write_dicom(tmp_path / "well/cine", CT)
    splits = read({"train": tmp_path})
    assert len(splits.train) == 3
    assert "picture_range = [-" in splits.faults()[0] and "multi-frame" in splits.faults()[1]
    images(tmp_path, cat=2)  # such a folder is read as it always was
    assert read({"train": tmp_path}).train.origins.tolist() == ["cat/cat-0.png", "cat/cat-1.png"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: (folder / "ct/IM3").unlink(), "not evenly spaced"),
        (lambda folder: write_dicom(folder / "ct/scout", CT[0], SeriesInstanceUID="1.9"), "one DICOM series"),
        (lambda folder: write_nifti(folder / "m.nii", CT[:3] > 0), r"it is \[3, 6, 8\], and its image \[4"),
        (lambda folder: write_nifti(folder / "m.nii", CT > 0, affine=np.eye(4)), "lies elsewhere"),
        (lambda folder: write_nifti(folder / "m.nii", CT / 7, dtype=np.float32), "whole number"),
        (lambda folder: (folder / "m.nii").write_bytes((folder / "m.nii").read_bytes()[:-9]), "the mask"),
    ],
)
def test_a_mask_must_lie_on_its_image(tmp_path, spoil, cause):
    write_series(tmp_path / "ct", CT)
    write_nifti(tmp_path / "m.nii", CT > 0, "RAS")
    splits = read(keys := listing(tmp_path, path=["ct"], seg=["m.nii"]), mask="seg")
    preprocessing = preprocessing_of(
        splits, classes=["air", "bone"], picture_size=[4, 6, 8], picture_range=WINDOW
    )
    expected = WINDOWED[None], torch.tensor(CT > 0).long()
    torch.testing.assert_close(splits.prepared(preprocessing).train[0], expected)
    spoil(tmp_path)
    with pytest.raises(fl.SetupError, match=cause):
        read(keys, mask="seg")


def test_flat_masks_and_what_the_job_must_say(tmp_path):
    values = np.random.default_rng(0).choice(np.uint8([0, 1, 255]), (9, 12))
    images(tmp_path, cat=1)
    mask = Image.fromarray(values)
    mask.putpalette(np.random.default_rng(0).bytes(768))
    mask.save(tmp_path / "m.png")
    splits = read(listing(tmp_path, path=["cat/cat-0.png"], seg=["m.png"]), mask="seg")
    assert "masks of the values 0, 1, 255" in splits.summary()
    ask = Sum([splits] * 3)
    assert asyncio.run(pooled_statistics(ask.schemas, DataOptions(), ask))["rows"] == 3

    def example(**options):
        return splits.prepared(preprocessing_of(splits, **{"picture_size": [4, 5], **options}), 5).train[0]

    x, y = example(classes={"rest": [0], "organ": [1, 255]})
    stored = torch.tensor(values > 0).float()[None, None]
    assert x.shape == (3, 4, 5) and y.dtype == torch.int64
    assert torch.equal(y, nn.functional.interpolate(stored, (4, 5), mode="nearest-exact")[0, 0].long())
    with pytest.raises(fl.SetupError, match="must list the masks' values"):
        example()
    with pytest.raises(SchemaMismatch, match="the mask holds 255"):
        example(classes=[0, 1])
    with pytest.raises(SchemaMismatch, match="these are flat"):
        example(classes=[0, 1, 255], picture_size=[2, 4, 5])
    # Under a budget nothing is refused because of the rows.
    assert example(classes=[0, 1], private=True)[1].unique().tolist() == [0, 1]
    x, y = example(classes=[0, 1], picture_size=[2, 4, 5], private=True)
    assert x.shape[1:] == y.shape == (2, 4, 5) and not x.any()
    with pytest.raises(fl.SetupError, match="site-1: its images have masks, and the others' have one label"):
        preprocessing_of(other := read({"train": tmp_path}), splits, other)


@pytest.mark.slow
async def test_volumes_with_masks_train_as_in_plain_pytorch(federation, tmp_path):
    volumes, datasets = [np.roll(CT, n) // (n + 1) for n in range(6)], {}
    for n, values in enumerate(volumes):
        write_nifti(tmp_path / f"{n}.nii.gz", values, "RAS")
        write_nifti(tmp_path / f"{n}-seg.nii.gz", (values > 40) * 7)
    for name, own in {"a": "01", "b": "23", "c": "45"}.items():
        files = {"path": [f"{n}.nii.gz" for n in own], "seg": [f"{n}-seg.nii.gz" for n in own]}
        keys = listing(tmp_path, f"{name}.csv", **files)
        datasets[name] = keys | {"mask": "seg", "test": keys["train"]}
    await federation.start(datasets)
    plain, held = nn.Conv3d(1, 2, 1), {"test": keys["train"], "image": "path", "mask": "seg"}
    options = {"classes": [0, 7], "picture_size": [4, 6, 8], "picture_range": WINDOW, "holdout": held}
    result = await federation.fit(config(copy.deepcopy(plain)), rounds=1, out=tmp_path / "run", **options)

    stacked = torch.tensor(np.array(volumes))
    nn.functional.cross_entropy(
        plain((stacked[:, None].clip(*WINDOW) + 160) / 400), (stacked > 40).long()
    ).backward()
    torch.optim.SGD(plain.parameters(), lr=0.5).step()
    torch.testing.assert_close(result.model.state_dict(), plain.state_dict())
    assert result.history[-1]["test"]["examples"] == 6 and result.history[-1]["holdout"]["examples"] == 2


@pytest.mark.compared
async def test_several_labels_match_by_name(federation, tmp_path):
    images(tmp_path, cat=6, dog=6, fox=6)
    datasets = {}
    for n, site in enumerate("abc"):
        kinds = np.repeat(["cat", "dog", "fox"], 2)
        paths = [f"{kind}/{kind}-{2 * n + row % 2}.png" for row, kind in enumerate(kinds)]
        keys = listing(tmp_path, f"{site}.csv", path=paths, pet=kinds != "fox", barks=(kinds != "cat") * 1)
        datasets[site] = keys | {"labels": ["pet", "barks"][:: (-1) ** n]}
    await federation.start(datasets)
    settings, held = (
        config(lr=2, loss="binary_cross_entropy_with_logits", epochs=9),
        {"test": keys["train"], "image": "path"},
    )
    await federation.fit(settings, rounds=2, picture_size=2, holdout=held, out=tmp_path / "run")
    table = pd.read_csv(
        io.StringIO(cli("predict", tmp_path / "run", keys["train"], "--image", "path").stdout)
    )
    assert table.file.tolist() == paths
    for name in ("pet", "barks"):
        assert (table[f"probability_{name}"] > 0.5).tolist() == table[name].astype(bool).tolist()
