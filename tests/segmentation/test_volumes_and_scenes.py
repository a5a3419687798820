"""Stacks of slices, georeferenced images, and scenes that do not fit in memory."""

import pickle
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from scenes import make_scenes, planned, scene, tiny_segmenter
from torch.nn import functional

import dltoolkit as dl
from dltoolkit.data.preprocessing import Preprocessing
from dltoolkit.data.scenes import CachedScenes
from dltoolkit.segmentation import batches, tiles

AFFINE = np.array([[-0.8, 0, 0, 90], [0, 0.8, 0, -20], [0, 0, 3, 7], [0, 0, 0, 1]])


def volume(number):
    """Five slices of 24×32, in Hounsfield's units, and their classes."""
    masks = np.stack([scene(5 * number + at, (24, 32))[1] for at in range(5)])
    return (np.random.default_rng(number).normal(-600, 30, masks.shape) + 500.0 * masks).astype(np.int16), masks


def save_volume(values, path, affine=AFFINE):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".tif"):
        tifffile.imwrite(path, values, photometric="minisblack")
    else:
        nibabel.save(nibabel.Nifti1Image(values.T, affine), path)


def make_volumes(ending):
    for number in range(8):
        for folder, values in zip(("images", "labels"), volume(number), strict=True):
            save_volume(values, f"d/{folder}/scan{number}{ending}")


def per_pixel(num_classes, in_channels):
    return torch.nn.Sequential(torch.nn.Conv2d(in_channels, 8, 1), torch.nn.ReLU(), torch.nn.Conv2d(8, num_classes, 1))


@pytest.mark.parametrize("ending", [".tif", ".nii.gz"])
def test_a_volume_is_a_group_of_slices_and_its_mask_is_written_as_one(ending):
    make_volumes(ending)
    run = dl.fit(dl.Segment(data="d", model=per_pixel, steps=60, lr=0.05, augment="none", val_fraction=0.25))
    scans = {name.split("#")[0] for name in run.predictions()["id"]}
    assert len(scans) == 2 and len(run.predictions()) == 10

    values, truth = volume(99)
    save_volume(values, f"new/scan{ending}")
    trained = dl.load(run)
    mask = trained.predict("new")["mask"].item()
    assert (mask == truth).mean() > 0.99
    for _ in range(2):  # the second replaces the first
        file = trained.predict("new", out="predicted")["mask"].item()
    assert Path(file).name == f"scan{ending}"
    if ending == ".tif":
        assert np.array_equal(tifffile.imread(file), mask)
    else:
        assert np.array_equal(nibabel.load(file).get_fdata().T, mask) and np.allclose(nibabel.load(file).affine, AFFINE)
    Path(file).replace(f"d/labels/scan0{ending}")
    with pytest.raises(dl.InputError, match="a mask that dltoolkit predicted"):
        dl.Segment(data="d", model=per_pixel).plan()


def test_a_scan_gets_the_same_mask_in_any_orientation():
    make_volumes(".nii")
    model = torch.nn.Conv2d(1, 3, 5, padding=2)
    trained = dl.load(dl.fit(dl.Segment(data="d", model=model, steps=1)))
    scan = nibabel.load("d/images/scan0.nii")
    nibabel.save(scan.as_reoriented([[1, -1], [0, 1], [2, 1]]), "turned.nii")
    first, second = (
        nibabel.as_closest_canonical(nibabel.load(trained.predict(file, out="masks")["mask"].item())).get_fdata()
        for file in ("d/images/scan0.nii", "turned.nii")
    )
    assert np.array_equal(first, second) and len(np.unique(first)) > 1


@pytest.mark.parametrize(
    ("slices", "affine", "message"),
    [(4, AFFINE, "its mask has 4 slices, and it has 5"), (5, np.eye(4), "oriented as LAS, and its mask as RAS")],
)
def test_a_mask_that_does_not_fit_its_volume_is_refused(slices, affine, message):
    make_volumes(".nii")
    for number in range(8):
        save_volume(volume(number)[1][:slices], f"d/labels/scan{number}.nii", affine)
    with pytest.raises(dl.InputError, match=rf"scan3\.nii: .*{message}"):
        dl.Segment(data="d", model=per_pixel).plan()


def test_a_geotiff_s_mask_is_of_the_same_place_and_a_stack_is_segmented_by_slices():
    trained = dl.load(dl.fit(dl.Segment(data=make_scenes("d"), model=tiny_segmenter, steps=1)))
    keys = (1, 1, 0, 3, 1024, 0, 1, 1, 1026, 34737, 9, 0, 3072, 0, 1, 32633)
    tags = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0)), (34735, "H", 16, keys)]
    tifffile.imwrite("place.tif", scene(0)[0], extratags=[*tags, (34737, "s", 0, "Réseau |".encode())])
    tifffile.imwrite("stack.tif", np.stack([scene(n)[0] for n in range(5)]))
    place, stack = trained.predict(["place.tif", "stack.tif"], out="predicted")["mask"]
    plain = np.stack(trained.predict([scene(n)[0] for n in range(5)])["mask"])
    with tifffile.TiffFile("place.tif") as image, tifffile.TiffFile(place) as mask:
        assert mask.geotiff_metadata == image.geotiff_metadata and mask.geotiff_metadata["ModelTiepoint"][3] == 5e5
        assert np.array_equal(mask.asarray(), plain[0])
    assert np.array_equal(tifffile.imread(stack), plain)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_any_window_of_a_cached_scene_is_that_of_the_scene(dtype):
    generator = np.random.default_rng(0)
    sizes = [(1, 1), (64, 128), (131, 67), (200, 321)]
    pairs = [(torch.randint(256, (5, *size)).to(dtype), torch.randint(9, size).byte()) for size in sizes]
    scenes = CachedScenes(pairs.__getitem__, sizes, pairs[0][0], key=str(Path.cwd()))
    reopened = pickle.loads(pickle.dumps(scenes))  # as in a spawned worker
    for index, size in enumerate(sizes):
        assert scenes(index)[0].shape == (5, *size)
        for top, left, height, width in generator.integers([0, 0, 1, 1], [*size, 150, 150], (25, 4)).tolist():
            window = ..., slice(top, top + height), slice(left, left + width)
            for cached, whole in zip(reopened(index), pairs[index], strict=True):
                assert not isinstance(cached, torch.Tensor) and torch.equal(cached[window], whole[window])


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 0, "resize": "squeeze"}, {"workers": 1}], ids=str)
def test_patches_from_the_disk_are_those_from_memory_and_each_scene_is_decoded_once(options, monkeypatch):
    def epoch():
        plan = planned(image_size=48, augment="overhead", **options)
        return [part for batch in plan.recipe.build_batches(plan, "train", training=True).epoch() for part in batch]

    make_scenes("d", size=lambda number: (100 + number, 150))
    in_memory = epoch()
    monkeypatch.setattr(batches, "MEMORY_LIMIT", 0)
    first = epoch()
    monkeypatch.setattr(batches, "in_channels", lambda *given: pytest.fail("decoded again"))
    for from_disk in (first, epoch()):
        assert all(torch.equal(*pair) for pair in zip(in_memory, from_disk, strict=True))


def test_a_squeezed_scene_s_scores_are_enlarged_in_strips(monkeypatch):
    monkeypatch.setattr(tiles, "_SCORES_AT_ONCE", 20_000)
    model, image = torch.nn.Conv2d(3, 20, 1), torch.from_numpy(scene(0, (173, 90))[0]).permute(2, 0, 1)
    preprocessing = Preprocessing(32, (0.5,) * 3, (0.25,) * 3, is_whole=True)
    strips = [scores for _, scores in tiles.Tiling(preprocessing, 20).tiles(model, image, torch.device("cpu"))]
    small = model(preprocessing.normalize(preprocessing.frame(image[None])))
    assert max(strip.numel() for strip in strips) <= 20_000
    torch.testing.assert_close(torch.cat(strips, 1), functional.interpolate(small, (173, 90), mode="bilinear")[0])


def test_a_launch_says_when_the_test_images_are_of_another_scale():
    make_scenes("d/train")
    make_scenes("d/test", range(20, 22), size=(40, 48))
    assert not any("another scale" in note for note in planned().notes)
    make_scenes("d/test", range(20, 22), size=(80, 96))
    assert any("test images are about 96×80 px, and training's are 32×32" in note for note in planned().notes)
