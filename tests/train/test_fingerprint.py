"""Recognising data by its content costs a bounded amount."""

import numpy as np

from dlcore.data import fingerprint as fingerprints
from dlcore.data.batches import Arrays, DatasetSource
from dlcore.data.fingerprint import fingerprint


def test_a_huge_array_is_sampled_and_its_labels_are_read_in_full(monkeypatch):
    monkeypatch.setattr(fingerprints, "_BLOCK_BYTES", 2**14)
    terabyte, labels = np.broadcast_to(np.uint8(0), (2**26, 2**14)), np.zeros(2**26, np.uint8)
    assert sum(block.nbytes for block in fingerprints._blocks(terabyte)) == 64 * 2**14
    before = fingerprint(Arrays(terabyte, labels))
    labels[12_345_678] = 1
    after = fingerprint(Arrays(terabyte, labels))
    assert before[0] == after[0] and before[1] != after[1]


def test_a_users_dataset_is_sampled_from_its_first_sample_to_its_last():
    class Endless:
        def __init__(self, last):
            self.last, self.reads = last, 0

        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            self.reads += 1
            return np.full(3, self.last if index == len(self) - 1 else index), 0

    data = Endless(0)
    assert (
        fingerprint(DatasetSource(data))
        == fingerprint(DatasetSource(Endless(0)))
        != fingerprint(DatasetSource(Endless(1)))
    )
    assert data.reads < 300
