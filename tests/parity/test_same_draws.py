"""Initial weights, batch order and dropout masks are the same bits on every device and thread count."""

import hashlib
from functools import cache

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from tests.parity.cases import images

THREADS = [1, 2, 3, 7]


@pytest.fixture(
    params=[*(("cpu", count) for count in THREADS), pytest.param(("cuda", 1), marks=pytest.mark.cuda)],
    ids=lambda place: f"{place[0]}-{place[1]}",
)
def elsewhere(request, threads):
    """Each device but "numpy", with each thread count that it can have."""
    device, count = request.param
    threads(count)
    return device


@pytest.fixture
def threads():
    before = dl.get_num_threads()
    yield dl.set_num_threads
    dl.set_num_threads(before)


def digests(model):
    return {key: hashlib.sha256(array.tobytes()).hexdigest() for key, array in model.state_dict().items()}


def initial_weights(name, device, seed=5):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLCORE_DEVICE", device)
        dl.manual_seed(seed)
        model = dl.models.BY_NAME[name]()
    assert next(model.parameters()).device == device
    return digests(model)


weights_on_numpy = cache(lambda name: initial_weights(name, "numpy"))


@pytest.mark.parametrize("name", dl.models.BY_NAME)
def test_initial_weights(name, elsewhere):
    assert initial_weights(name, elsewhere) == weights_on_numpy(name)


def test_another_seed_gives_other_weights():
    assert initial_weights("lenet", "numpy", seed=6)["0.weight"] != weights_on_numpy("lenet")["0.weight"]


class Witness(nn.Module):
    """Keeps the samples and the masks of each step. The masks are large enough for threads to share."""

    def __init__(self):
        self.weight, self.seen = nn.Parameter(np.ones(1)), []
        self.on_images, self.on_rows = nn.Dropout(0.3), nn.Dropout(0.5)

    def forward(self, x):
        masks = self.on_images(dl.ones(len(x), 5, 61, 67)), self.on_rows(dl.ones(len(x), 20_011))
        self.seen.append([x, *masks])
        return x * self.weight


def draws_of_a_fit(device):
    model, samples = Witness(), np.arange(25.0)
    optimizer = dl.optim.SGD(model.parameters(), lr=0)
    trainer = dl.Trainer(model, nn.MSELoss(), optimizer, device=device, seed=11)
    trainer.fit((samples, samples), epochs=2, batch_size=8, validation=0.2)
    return [[part.numpy() for part in step] for step in model.seen]


def test_splits_batch_order_and_dropout_masks(elsewhere):
    expected = draws_of_a_fit("numpy")
    first_epoch, second_epoch = expected[0], expected[4]
    assert not any(map(np.array_equal, first_epoch, second_epoch))
    np.testing.assert_equal(draws_of_a_fit(elsewhere), expected)


@pytest.mark.parametrize(
    "name",
    ["mlp", "lenet", "cnn", *(pytest.param(n, marks=pytest.mark.slow) for n in ("resnet9", "resnet18"))],
)
def test_a_whole_run_on_the_cpu_is_the_same_for_any_thread_count(name, threads, monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "cpu")
    x, y = images(300)

    def run(count):
        threads(count)
        dl.manual_seed(1)
        model = nn.Sequential(nn.Standardize(), dl.models.BY_NAME[name](10, (1, 28, 28)))
        trainer = dl.Trainer(model, nn.CrossEntropyLoss(), dl.optim.AdamW(model.parameters(), lr=3e-3))
        history = trainer.fit((x, y), epochs=2)
        return digests(model), [row["loss"] for row in history], model.predict(x).tobytes()

    first, *others = map(run, THREADS)
    assert others == [first] * len(others)
