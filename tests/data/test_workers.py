"""Loader workers that last from one epoch to the next."""

import os

import pytest
import torch

import dltoolkit as dl

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Processes:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, os.getpid()


def test_workers_last_only_if_they_are_asked_to():
    for lasts in (True, False):
        batches = dl.data.DatasetBatches(Processes(), batch_size=4, workers=1, persistent_workers=lasts)
        pids = {pid for epoch in range(3) for batch in batches.epoch(epoch) for pid in batch[1].tolist()}
        assert len(pids) == (1 if lasts else 3)


def test_a_pass_in_the_middle_of_another_leaves_it_whole():
    batches = dl.data.DatasetBatches(Processes(), batch_size=2, shuffle=True, workers=1, persistent_workers=True)
    for epoch in range(1, 3):
        for batch in batches.epoch(epoch):
            assert torch.equal(batch[0], batch.indices)
            other = next(batches.epoch())
            assert torch.equal(other[0], other.indices)


class Growing(torch.utils.data.Dataset):
    brightness = 0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full((1, 8, 8), float(self.brightness + index)), index % 2


@pytest.mark.parametrize("start_method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_workers_see_what_an_observer_does_to_the_dataset(start_method):
    def losses(workers):
        data = Growing()

        class Brighten(dl.Observer):
            def evaluated(self, row, evaluation, best):
                data.brightness += 5

        recipe = dl.Classify(data=data, val_data=Growing(), epochs=3, workers=workers, observers=Brighten())
        return dl.fit(recipe.replace(worker_start_method=start_method)).history()["train/loss"].tolist()

    assert losses(1) == losses(0)
