"""Sequence classifiers as PyTorch's users write them: packed, recorded, saved and resumed."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.errors import IndexingError, UsageError
from dlcore.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from tests.pytorch import assert_close, assert_identical, cases, compare, normal, torch
from tests.train.resumable import Losses
from tests.train.runs import Pair, Y, everything, new_trainer

LENGTHS = np.array([5, 1, 3, 2, 4, 5, 2, 3])
TOKENS = np.random.default_rng(0).integers(1, 9, (8, 6)) * (np.arange(6) < LENGTHS[:, None])


def classifier(summarize, dropout=0.0):
    def build(lib):
        class Net(lib.nn.Module):
            def __init__(self):
                super().__init__()
                self.words = lib.nn.Embedding(9, 3, padding_idx=0)
                self.lstm = lib.nn.LSTM(3, 7, 2, batch_first=True, dropout=dropout, bidirectional=True)
                self.conv, self.head = lib.nn.Conv1d(3, 14, 3), lib.nn.Linear(14, 3)

            def forward(self, tokens, lengths):
                return self.head(summarize(lib, self, self.words(tokens), lengths))

        return Net()

    return build


def last_states(lib, net, x, lengths):
    _, (h, _) = net.lstm(lib.nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False))
    return lib.cat([h[-2], h[-1]], 1)


def last_outputs(lib, net, x, lengths):
    rnn = lib.nn.utils.rnn
    packed, _ = net.lstm(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
    output, lengths = rnn.pad_packed_sequence(packed, batch_first=True)
    return output[lib.arange(len(output)), lengths - 1]


SUMMARIES = {
    "last states": last_states,
    "last outputs": last_outputs,
    "last step": lambda lib, net, x, _: net.lstm(x)[0][:, -1],
    "largest filter outputs": lambda lib, net, x, _: net.conv(x.permute(0, 2, 1)).max(2)[0],
}


@pytest.mark.parametrize(**cases(SUMMARIES))
def test_recorded_steps_follow_pytorch_as_lengths_change(device, case):
    pair = Pair(classifier(case))
    pair.step((TOKENS, LENGTHS), times=2)
    pair.step((TOKENS, np.minimum(LENGTHS, 4)))
    pair.evaluate((TOKENS, LENGTHS))


def test_a_bad_token_or_length_is_named_and_changes_nothing(device):
    trainer = new_trainer(classifier(last_states))
    trainer.step((TOKENS, LENGTHS), Y)
    before = everything(trainer)
    with pytest.raises(IndexingError, match=r"words.*from 0 to 8 .* got index 9$"):
        float(trainer.step((TOKENS + 1, LENGTHS), Y))
    with pytest.raises(UsageError, match=r"lstm.*lengths from 1 to 6, .* got 0$"):
        float(trainer.step((TOKENS, LENGTHS - 1), Y))
    assert_identical(everything(trainer), before)


def test_a_resumed_run_ends_as_an_unbroken_one_and_its_model_loads(device, tmp_path):
    build, x = classifier(last_states, dropout=0.5), (np.tile(TOKENS, (2, 1)), np.tile(LENGTHS, 2))

    def run(run_dir, *callbacks):
        trainer = new_trainer(build, callbacks=callbacks)
        trainer.fit((x, np.tile(Y, 2)), epochs=2, batch_size=8, run_dir=run_dir, resume=bool(run_dir))
        return trainer

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, Losses(3))
    resumed = run(tmp_path, Losses())
    assert_identical(everything(resumed), everything(run(None, Losses())))
    loaded = dl.load(tmp_path / "model.safetensors", into=build(dl))
    assert_identical(loaded.predict(x, 8), resumed.model.predict(x, 8))


@pytest.mark.parametrize(("batch_first", "total_length"), [(False, None), (True, 5), (True, 6), (False, 8)])
def test_packing_and_padding_agree_with_pytorch(device, batch_first, total_length):
    def function(lib, x):
        packed = lib.nn.utils.rnn.pack_padded_sequence(x, LENGTHS.tolist(), enforce_sorted=False)
        return lib.nn.utils.rnn.pad_packed_sequence(packed, batch_first, -1.0, total_length)

    compare(function, (6, 8, 3))


@pytest.mark.parametrize(("batch_first", "side"), [(False, "right"), (True, "left")])
def test_pad_sequence_agrees_with_pytorch(device, batch_first, side):
    compare(lambda lib, *x: lib.nn.utils.rnn.pad_sequence(x, batch_first, 7.0, side), (2, 3), (4, 3), (1, 3))
    texts = [[4, 2], [], [2**40 + 1]]
    expected = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(t).long() for t in texts], batch_first, 0.0, side
    )
    assert_close(pad_sequence(texts, batch_first, padding_side=side), expected)


def test_a_float_fills_integers_without_rounding_the_rest(device):
    x = dl.tensor([2**40 + 1, 3])
    x[x < 5] = 0.0
    assert x.tolist() == [2**40 + 1, 0]


def packed():
    return pack_padded_sequence(normal(5, 2, 3), [2, 4])


MISTAKES = {
    r"shape of lengths to be \(2,\)": lambda: pack_padded_sequence(normal(5, 2, 3), [2, 4, 1]),
    r"at least the longest length, 4, got 3": lambda: pad_packed_sequence(packed(), total_length=3),
    r"from 1 to 5, got 6": lambda: pad_packed_sequence(pack_padded_sequence(normal(5, 2, 3), [6, 1])),
    r"a PackedSequence, got": lambda: pad_packed_sequence(dl.zeros(5, 2, 3)),
    r"call pad_packed_sequence": lambda: packed().data,
    r"a PackedSequence or lengths=, got both": lambda: nn.LSTM(3, 7)(packed(), lengths=[2, 4]),
    r"differ in length alone, got \[\(1, 2\), \(1, 3\)\]": lambda: pad_sequence([normal(1, 2), normal(1, 3)]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(UsageError, match=message):
        MISTAKES[message]()
