"""`autograd.grad`, `Function` and hooks do what PyTorch's do, eager and compiled."""

import copy
import gc
import weakref

import numpy as np
import pytest

import dlcore as dl
from dlcore.errors import GradientError
from tests.pytorch import as_tensor, assert_close, assert_same_state, cases, normal, torch, twins
from tests.train.runs import X, Y


@pytest.fixture(autouse=True)
def _on_the_reference(monkeypatch):
    monkeypatch.setenv("DLCORE_DEVICE", "numpy")


def grad_at_an_intermediate(lib, x, w):
    hidden = (x * w).tanh()
    return [*lib.autograd.grad((hidden * hidden * w).sum(), [hidden, x]), x.grad is None]


def grad_of_several_outputs(lib, x, w):
    y = x * w
    return lib.autograd.grad([y, y.sum(), x], [x, x, w], [w.detach() * x.detach(), None, x.detach()])


def grad_leaves_the_rest_of_the_graph(lib, x, w):
    early = x.exp()
    lib.autograd.grad((early * w).sum(), w)
    early.sum().backward()
    return [x.grad]


def unused_inputs(lib, x, w):
    unused = lib.autograd.grad(x.sum(), [x, w], allow_unused=True)[1]
    return [unused is None, lib.autograd.grad(x.sum(), w, materialize_grads=True)[0]]


def backward_into_some_inputs(lib, x, w):
    hidden = x * w
    (hidden * hidden).sum().backward(inputs=[hidden, w])
    return [hidden.grad, w.grad, x.grad is None]


def backward_with_a_graph(lib, x, w):
    (x**3 * w).sum().backward(create_graph=True)
    first = x.grad
    x.grad = w.grad = None
    first.square().sum().backward()
    return [first, x.grad, w.grad]


def tensor_hooks(lib, x, w):
    seen, hidden = [], x * w
    hidden.retain_grad()
    hidden.register_hook(lambda grad: grad * 2)
    hidden.register_hook(seen.append)
    hidden.register_hook(lambda grad: grad * 100).remove()
    w.register_hook(lambda grad: grad.clamp(-1, 1))
    x.register_hook(seen.append)
    for _ in range(2):
        (hidden.tanh().sum() + hidden.sum()).backward(retain_graph=True)
    return [*seen, hidden.grad, x.grad, w.grad]


def a_hook_stays_with_the_value_before_a_write(lib, x, w):
    seen, hidden = [], x * 2
    hidden.register_hook(seen.append)
    hidden.mul_(w).sum().backward()
    return seen


def a_hook_after_accumulation(lib, x, w):
    seen = []
    w.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    for _ in range(2):
        (x * w).sum().backward()
    return seen


def a_function_with_two_outputs(lib, x, w):
    class Both(lib.autograd.Function):
        @staticmethod
        def forward(ctx, a, scale, b):
            grown, places = (a * b).exp(), a.argmax(1)
            ctx.save_for_backward(a, None, b, grown)
            ctx.scale = scale
            return grown, places, a * scale

        @staticmethod
        def backward(ctx, by_grown, _, by_scaled):
            a, _, b, grown = ctx.saved_tensors
            assert ctx.needs_input_grad == (True, False, True)
            return by_grown * grown * b + by_scaled * ctx.scale, None, by_grown * grown * a

    grown, places, _ = Both.apply(x, 3.0, w)
    first = lib.autograd.grad(grown.sum(), [x, w], create_graph=True)
    return [places, *first, *lib.autograd.grad(sum(grad.square().sum() for grad in first), [x, w])]


def gradient_reversal(lib, x, w):
    class Reverse(lib.autograd.Function):
        @staticmethod
        def forward(x, rate):
            return x.view_as(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.rate = inputs[1]

        @staticmethod
        def backward(ctx, grad):
            return -ctx.rate * grad, None

    (Reverse.apply(x, 0.5) * w + x).square().sum().backward()
    return [x.grad, w.grad, x.is_leaf]


def a_function_in_place(lib, x, w):
    class Doubled(lib.autograd.Function):
        @staticmethod
        def forward(ctx, a):
            ctx.mark_dirty(a)
            return a.mul_(2)

        @staticmethod
        def backward(ctx, grad):
            return grad * 5

    hidden = x + w
    Doubled.apply(hidden[1])
    hidden.square().sum().backward()
    return [hidden, x.grad, w.grad]


def checkpointed(lib, function):
    class Recomputed(lib.autograd.Function):
        @staticmethod
        def forward(ctx, a):
            ctx.save_for_backward(a)
            return function(a)

        @staticmethod
        def backward(ctx, grad):
            a = ctx.saved_tensors[0].detach().requires_grad_()
            with lib.enable_grad():
                function(a).backward(grad)
            return a.grad

    return Recomputed.apply


def a_backward_inside_a_backward(lib, x, w):
    checkpointed(lib, lambda a: (a * w).tanh())(x * 2).sum().backward()
    return [x.grad, w.grad]


STORIES = [
    *(grad_at_an_intermediate, grad_of_several_outputs, grad_leaves_the_rest_of_the_graph, unused_inputs),
    *(
        backward_into_some_inputs,
        backward_with_a_graph,
        tensor_hooks,
        a_hook_stays_with_the_value_before_a_write,
    ),
    *(a_hook_after_accumulation, a_function_with_two_outputs, gradient_reversal, a_function_in_place),
    a_backward_inside_a_backward,
]
WRAPS = pytest.mark.parametrize("wrap", [lambda function: function, dl.compile], ids=["eager", "compiled"])


def assert_all_close(found, expected):
    for place, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        assert got is wanted if wanted is None else assert_close(got, wanted, f"result {place}") is None


@WRAPS
@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(**cases({story.__name__: story for story in STORIES}))
def test_a_story_about_tensors(case, wrap):
    def leaves(lib):
        return [lib.nn.Parameter(as_tensor(lib, array)) for array in (normal(3, 4), normal(4))]

    story = wrap(case)
    for _ in range(2):
        assert_all_close(story(dl, *leaves(dl)), case(torch, *leaves(torch)))


def small(lib):
    return lib.nn.Sequential(lib.nn.Linear(4, 5), lib.nn.Tanh(), lib.nn.Linear(5, 3))


@WRAPS
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_module_hooks(wrap):
    def story(lib, model):
        seen = []
        model[0].register_forward_pre_hook(lambda module, args: args[0] + 1)
        model[0].register_forward_pre_hook(
            lambda module, args, kwargs: ((args[0] * 2,), kwargs), prepend=True, with_kwargs=True
        )
        model[1].register_forward_hook(lambda module, args, output: output * args[0])
        model[1].register_forward_hook(lambda module, args, output: seen.append(output))
        model.register_forward_hook(lambda module, args, output: output * 0).remove()
        model[2].register_full_backward_pre_hook(lambda module, grads: (grads[0] * 3,))
        model[1].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] - outputs[0],))
        model[0].register_full_backward_hook(lambda module, inputs, outputs: seen.extend([*inputs, *outputs]))
        model(as_tensor(lib, X)).square().sum().backward()
        return [*seen, *(p.grad for p in model.parameters())]

    ours, theirs = twins(small)
    assert_all_close(wrap(story)(dl, ours), story(torch, theirs))


@pytest.mark.parametrize("kind", ["parameter", "forward", "backward", "checkpoint"])
def test_a_trainer_follows_a_hook_from_when_it_is_added_until_it_is_removed(kind):
    def added(lib, model):
        if kind == "parameter":
            return model[0].weight.register_hook(lambda grad: grad * -2)
        if kind == "backward":
            return model[1].register_full_backward_hook(lambda module, inputs, outputs: outputs)
        if kind == "checkpoint":
            return model[2].register_forward_hook(lambda m, args, output: checkpointed(lib, m.forward)(*args))
        return model[1].register_forward_hook(lambda module, args, output: output + 1)

    ours, theirs = twins(small)
    trainer = dl.Trainer(ours, dl.nn.CrossEntropyLoss(), dl.optim.SGD(ours.parameters(), 0.5))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.5)
    for step in range(9):
        if step == 3:
            handles = added(dl, ours), added(torch, theirs)
        for handle in handles if step == 6 else ():
            handle.remove()
        trainer.step(X, Y)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(theirs(as_tensor(torch, X)), torch.tensor(Y)).backward()
        optimizer.step()
        assert_same_state(ours, theirs)
        assert_close(ours.predict(X), theirs(as_tensor(torch, X)))


def test_a_copy_has_hooks_of_its_own():
    model = small(dl)
    handle = model.register_forward_hook(lambda module, args, output: output * 0)
    other = copy.deepcopy(model)
    handle.remove()
    assert model.predict(X).any() and not other.predict(X).any()


def test_predict_follows_a_hook_that_is_added_through_a_shallow_copy():
    model = small(dl)
    model.register_forward_hook(print).remove()
    assert model.predict(X).any() and model.predict(X).any()
    copy.copy(model).register_forward_hook(lambda module, args, output: output * 0)
    assert not model.predict(X).any()


def test_a_function_leaves_no_cycle():
    class Exp(dl.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.exp())
            return y

    gc.disable()
    try:
        y = Exp.apply(dl.ones(2).requires_grad_())
        alive = weakref.ref(y), weakref.ref(y.grad_fn)
        del y
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        (lambda g: (g, g), "1 gradients"),
        (lambda g: g[:1], "shape"),
        (lambda g: np.ones(3), "tensors or None"),
    ],
)
def test_a_wrong_backward_is_named(gradients, message):
    class Wrong(dl.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: gradients(grad))

    with pytest.raises(dl.Error, match=f"Wrong.backward.*{message}"):
        Wrong.apply(dl.ones(3).requires_grad_()).sum().backward()


def test_once_differentiable():
    class Square(dl.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @dl.autograd.function.once_differentiable
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    x = dl.ones(2).requires_grad_()
    (grad,) = dl.autograd.grad(Square.apply(x).sum(), x, create_graph=True)
    assert grad.tolist() == [2, 2]
    with pytest.raises(GradientError, match="once_differentiable"):
        (grad * x).sum().backward()


def test_errors_of_grad():
    x, w = dl.ones(2).requires_grad_(), dl.ones(2).requires_grad_()
    with pytest.raises(GradientError, match="input 1: pass allow_unused"):
        dl.autograd.grad(x.sum(), [x, w])
    with pytest.raises(GradientError, match="input 0 does not require"):
        dl.autograd.grad(x.sum(), dl.ones(2))
    x.register_hook(lambda grad: grad.sum())
    with pytest.raises(dl.Error, match=r"a hook to return a gradient of float32 and shape \(2,\)"):
        x.sum().backward()


def test_a_model_with_a_forward_hook_is_saved_as_weights(tmp_path):
    model = small(dl)
    model[1].register_forward_hook(lambda module, args, output: -output)
    dl.save(model, tmp_path / "model.safetensors")
    with pytest.raises(dl.Error, match="needs the code of Tanh with its hooks"):
        dl.load(tmp_path / "model.safetensors")
