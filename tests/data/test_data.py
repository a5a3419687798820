import pickle
import unicodedata
from collections import Counter

import numpy as np
import pytest
import scipy.io
import torch
import torchvision
from helpers import find_splits, make_images
from hypothesis import given
from hypothesis import strategies as st
from tasks import Plain

import dltoolkit as dl
from dltoolkit.data import DatasetBatches, ShardedBatchSampler
from dltoolkit.data.named import load_part


@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 5), st.integers(0, 9))
def test_ranks_share_out_the_batches_that_one_process_would_see(size, batch_size, world_size, epoch):
    def pairs(share):
        return list(zip(share.indices.tolist(), share.seeds.tolist(), strict=True))

    alone = [pairs(share) for share in ShardedBatchSampler(size, batch_size)._shares(epoch)]
    samplers = [ShardedBatchSampler(size, batch_size, rank=rank, world_size=world_size) for rank in range(world_size)]
    for whole, *shares in zip(alone, *(sampler._shares(epoch) for sampler in samplers), strict=True):
        assert sorted(whole) == sorted(pair for share in shares for pair in pairs(share))
        assert min(size, batch_size // 2) <= len(whole) <= batch_size
    indices, seeds = zip(*(pair for whole in alone for pair in whole), strict=True)
    assert sorted(indices) == list(range(size)) and len(set(seeds)) == size
    assert len(alone) == -(-size // batch_size)
    assert all(len(sampler) == len(list(sampler)) for sampler in samplers)


def test_each_epoch_and_seed_has_an_order_of_its_own():
    shares = [next(ShardedBatchSampler(50, 50, seed=seed)._shares(epoch)) for seed in (0, 1) for epoch in (0, 1)]
    assert len({tuple(share.indices.tolist()) for share in shares}) == 4


def test_validation_is_a_seeded_stratified_cut_of_train_and_never_test(tmp_path):
    root = str(make_images(tmp_path / "d", {"train/a": 40, "train/b": 10, "train/c": 1, "test/a": 3, "test/b": 3}))
    train, val, test = (find_splits(root).samples[split] for split in ("train", "val", "test"))
    assert Counter(val.labels) == {0: 4, 1: 1} and len(train) == 46 and len(test) == 6
    assert all(path.startswith("train/") for path in val.ids) and not set(val.ids) & set(train.ids)
    assert dl.Classify(data=root, seed=5).plan().manifest["val"]["ids"] == val.ids
    assert dl.Classify(data=root, split_seed=5).plan().manifest["val"]["ids"] != val.ids


def test_a_messy_folder_reads_as_a_clean_one(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    counts = {"Train/café": 2, "Train/z z/2024": 2, f"VALID/{decomposed}": 1, "Train/.ipynb_checkpoints": 1}
    root = make_images(tmp_path / "d", counts | {"__MACOSX/Train": 1, "Train/z z/.hidden": 1}, suffix=".JPG")
    for name in ["Train/café/Thumbs.db", "Train/café/._0.JPG", "Train/café/camera.cr2", "README.txt"]:
        (root / name).touch()
    (root / "Train/z z/loop").symlink_to(root)
    (root / "Train/linked").symlink_to(make_images(tmp_path / "elsewhere", {"x": 1}) / "x")

    splits = find_splits(str(root))
    assert splits.classes == ["café", "linked", "z z"]
    assert (splits.samples["train"].labels, splits.samples["val"].labels) == ([0, 0, 1, 2, 2], [0])
    assert len(splits.problems) == 1 and "Ignored 1 in train" in splits.notes[0] and "camera.cr2" in splits.notes[0]


def test_every_split_is_labelled_by_the_training_classes(tmp_path):
    root = make_images(tmp_path / "d", {"train/a": 2, "train/b": 2, "val/b": 2})
    assert find_splits(str(root)).samples["val"].labels == [1, 1]
    make_images(root, {"val/c": 1})
    with pytest.raises(dl.InputError, match=r"Training has no class 'c'.*val/c/0\.png"):
        find_splits(str(root))


def test_a_class_may_be_called_train(tmp_path):
    assert find_splits(str(make_images(tmp_path / "d", {"car": 3, "train": 3}))).classes == ["car", "train"]


def test_an_unlabelled_test_folder_is_named_and_left_out(tmp_path):
    splits = find_splits(str(make_images(tmp_path / "d", {"train/a": 3, "train/b": 3, "test": 2})))
    assert set(splits.samples) == {"train", "val"} and "'test/'" in splits.notes[0]


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ({".": 3}, {}, "no class folders"),
        ({"only": 3}, {}, "only the class 'only'"),
        ({"a": 1, "b": 1}, {}, "none is left for validation"),
        ({"train": 3, "val": 3}, {}, "have no class folders"),
        ({"val/a": 2, "test/a": 2}, {}, "no train folder"),
        ({"train/a": 2, "val/a": 2, "valid/a": 2}, {}, "two val folders"),
        ({"train/a": 2, "train/b": 2}, {"val_data": "d/train"}, "train and val share 4 files"),
        ({"train/a": 2, "train/b": 2}, {"val_data": "digits"}, "no validation part"),
    ],
)
def test_unusable_folders_say_why(tmp_path, counts, options, message):
    with pytest.raises(dl.InputError, match=message):
        dl.Classify(data=make_images(tmp_path / "d", counts), **options).plan()


def assert_like_torchvision(part, dataset):
    assert len(part.labels) == len(dataset)
    for index in (0, len(dataset) - 1):
        image, label = dataset[index]
        assert torch.equal(part.images[index], torchvision.transforms.functional.pil_to_tensor(image))
        assert part.labels[index] == label


def test_fashion_mnist_is_what_torchvision_reads(fashion_root):
    part = load_part("fashion-mnist", "test", str(fashion_root))
    assert_like_torchvision(part, torchvision.datasets.FashionMNIST(fashion_root, train=False))
    assert part.classes[0] == "T-shirt/top"


def test_cifar_and_svhn_layouts_are_what_torchvision_reads(tmp_path, monkeypatch):
    # Small stand-ins in the real file formats, so the checksums of the real files are switched off.
    pixels = np.random.default_rng(0).integers(0, 256, (4, 3072), dtype=np.uint8)
    for module in (torchvision.datasets.cifar, torchvision.datasets.svhn):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    monkeypatch.setattr(torchvision.datasets.SVHN, "download", lambda self: None)
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    (folder / "test_batch").write_bytes(pickle.dumps({"data": pixels, "labels": [1, 0, 1, 1]}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": ["airplane", "automobile"]}))
    scipy.io.savemat("test_32x32.mat", {"X": pixels.T.reshape(32, 32, 3, 4), "y": np.array([[10], [1], [2], [3]])})

    assert_like_torchvision(load_part("cifar10", "test", "."), torchvision.datasets.CIFAR10(".", train=False))
    assert_like_torchvision(load_part("svhn", "test", "."), torchvision.datasets.SVHN(".", split="test"))


def test_a_failed_download_points_to_data_root(monkeypatch):
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [])
    with pytest.raises(dl.InputError, match=r"Cannot read MNIST.*Set data_root"):
        dl.Classify(data="mnist", data_root="empty").plan()


def test_links_into_another_split_warn(tmp_path):
    root = make_images(tmp_path / "d", {"train/a": 2, "train/b": 2, "val/a": 1})
    (root / "val/a/link.png").symlink_to(root / "train/a/1.png")
    with pytest.warns(UserWarning, match=r"two splits under two names.*link\.png"):
        dl.Classify(data=root).plan()


def test_an_image_folder_with_fewer_classes_is_labelled_by_name(tmp_path):
    train, val = make_images(tmp_path / "d", dict.fromkeys("abc", 2)), make_images(tmp_path / "e", {"b": 1, "c": 1})
    assert find_splits(train, val_data=torchvision.datasets.ImageFolder(val)).samples["val"].labels == [1, 2]
    with pytest.raises(dl.InputError, match="no class 'z'"):
        find_splits(train, val_data=torchvision.datasets.ImageFolder(make_images(val, {"z": 1})))


class Augmented:
    """One image, over and over, through generators that the Dataset keeps for itself."""

    def __init__(self):
        import albumentations

        self.pipeline = albumentations.Compose([albumentations.RandomCrop(3, 3), albumentations.GaussNoise(p=1)])
        self.image = np.random.default_rng(0).integers(0, 255, (32, 32, 3), dtype=np.uint8)
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.pipeline(image=self.image)["image"].ravel(), self.rng.random()


def test_albumentations_and_other_own_generators_draw_for_each_sample_whoever_loads_it():
    def drawn(**settings):
        batches = list(DatasetBatches(Augmented(), batch_size=4, shuffle=True, **settings).epoch())
        return [torch.cat([batch[column] for batch in batches]) for column in (0, 1)]

    here, in_workers, other_seed = drawn(workers=0), drawn(workers=2), drawn(workers=0, seed=1)
    for column, same, other in zip(here, in_workers, other_seed, strict=True):
        assert len(column.unique(dim=0)) == 16 and torch.equal(column, same) and not torch.equal(column, other)


def test_an_albumentations_pipeline_made_afresh_is_the_same_data():
    class Counting(Plain):
        def forward(self, batch):
            return self.model(batch[0][:, :4].float())[:, 0]

    first, second = (dl.fit(dl.Custom(task=Counting, data=Augmented(), steps=2), out="run") for _ in range(2))
    assert first.config["id"] == second.config["id"]


def test_any_failure_of_a_download_is_named(monkeypatch, tmp_path):
    class FileURLRetrievalError(Exception):
        """As gdown's, which is no OSError."""

    def refuse(self):
        raise FileURLRetrievalError("Too many users have downloaded this file")

    monkeypatch.setattr("torchvision.datasets.CelebA.download", refuse)
    with pytest.raises(dl.InputError, match=r"Too many users.*data_root"):
        dl.Classify(data="celeba", data_root=tmp_path).plan()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_under_torchrun_a_process_takes_its_share_of_the_cores(monkeypatch, tmp_path):
    monkeypatch.setattr("dltoolkit.runs.devices.core_count", lambda: 48)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert dl.data.DatasetBatches(range(999), batch_size=1)._new_loader().num_workers == 22
    plan = dl.Classify(data=make_images(tmp_path / "data", {"a": 5, "b": 5})).plan()
    assert plan.recipe.build_batches(plan, "train", training=True).columns[0]._pixels._threads == 24
