"""A recorded step's gradients are eager code's, even where the forward calls alone do not show them."""

import numpy as np
import pytest

import dlcore as dl
from tests.pytorch import assert_close, assert_identical, cases
from tests.train.runs import Pair, X, Y, everything, new_trainer
from tests.train.test_never_stale import with_forward

pytestmark = pytest.mark.usefixtures("device")


def either_history(lib, self, x):
    a, b = self.a(x), self.b(x)
    mean = ((a + b) / 2).detach()
    chosen = a if self.calls % 2 else b
    chosen.data = mean
    return chosen


def either_output(lib, self, x):
    parts = lib.cat([self.a(x), self.b(x)], 1).chunk(2, 1)
    chosen, mean = parts[self.calls % 2] * 1, (parts[0] + parts[1]).detach()
    chosen.data = mean
    return chosen


def auxiliary_loss(lib, self, x):
    if self.training:
        (self.a(x) * self.b(x)).mean().backward()
    return self.a(x)


def shared_graph(lib, self, x):
    y = self.a(x)
    if self.training and self.calls % 3:
        y.square().mean().backward(retain_graph=True)
    return y


def only_inner_gradients(lib, self, x):
    y = self.a(x)
    if self.training:
        y.square().mean().backward()
    return y.detach() + self.b.bias


def adversarial_input(lib, self, x):
    if self.training:
        x = x.detach().requires_grad_()
        self.b(x).square().sum().backward()
        self.zero_grad()
        x = (x + 0.1 * x.grad).detach()
    return self.a(x)


def gradient_for_either(lib, self, x):
    if self.training:
        (self.a if self.calls % 2 else self.b).bias.grad = x.mean(0)[:3]
    return self.a(x) + self.b(x)


def gradient_that_is_read(lib, self, x):
    y = auxiliary_loss(lib, self, x)
    return y * self.b.bias.grad.sum().item() if self.training else y


FORWARDS = {
    function.__name__: function
    for function in (
        either_history,
        either_output,
        auxiliary_loss,
        shared_graph,
        only_inner_gradients,
        adversarial_input,
        gradient_for_either,
        gradient_that_is_read,
    )
}


@pytest.mark.parametrize(**cases(FORWARDS))
def test_the_update_is_pytorchs(case):
    pair = Pair(with_forward(case))
    pair.step(times=6)
    assert all(param.grad is None for param in pair.ours.model.parameters())


def test_a_loss_that_takes_either_history():
    def loss_for(lib):
        def loss(output, target):
            losses = [part.square().mean() for part in output]
            total = (losses[0] + losses[1]).detach()
            calls.append(None)
            losses[len(calls) % 2].data = total
            return losses[len(calls) % 2]

        calls = []
        return loss

    Pair(with_forward(lambda lib, self, x: (self.a(x), self.b(x))), loss_for).step(times=6)


def test_inner_gradients_are_clipped_with_the_others():
    pair = Pair(with_forward(auxiliary_loss))
    pair.change(lambda lib, run: setattr(run, "clip_norm", 0.1))
    pair.step(times=3)


def test_inner_gradients_of_micro_batches_count_by_their_samples():
    whole, divided = (new_trainer(with_forward(auxiliary_loss), micro_batch_size=size) for size in (None, 3))
    for _ in range(3):
        whole.step(X, Y), divided.step(X, Y)
    for key, value in whole.model.state_dict().items():
        assert_close(divided.model.state_dict()[key], value)


def test_gradients_from_before_a_step_neither_count_nor_change():
    plain, used = (new_trainer(with_forward(auxiliary_loss)) for _ in range(2))
    used.model.b.bias.grad = dl.ones(3)
    for _ in range(3):
        plain.step(X, Y), used.step(X, Y)
    with pytest.raises(dl.Error):
        used.step(X, Y + 5).item()  # A GPU reports a failure when the loss is read.
    assert_identical(everything(used), everything(plain))
    assert_identical(used.model.b.bias.grad.numpy(), np.ones(3, np.float32))
