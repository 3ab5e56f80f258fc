"""`no_grad` and its siblings as decorators of generators and coroutines."""

import asyncio
import inspect

import pytest

import dlcore as dl

# A decorator, and whether gradients are on inside what it decorates. Outside they are the other way.
DECORATORS = {
    "no_grad()": (lambda: dl.no_grad(), False),
    "no_grad": (lambda: dl.no_grad, False),
    "inference_mode()": (lambda: dl.inference_mode(), False),
    "inference_mode": (lambda: dl.inference_mode, False),
    "inference_mode(False)": (lambda: dl.inference_mode(False), True),
    "enable_grad()": (lambda: dl.enable_grad(), True),
    "set_grad_enabled(False)": (lambda: dl.set_grad_enabled(False), False),
}


def is_tracking():
    return (dl.ones(1, device="numpy", requires_grad=True) * 2).requires_grad


@pytest.fixture(params=DECORATORS)
def decorator_and_mode(request):
    make, inside = DECORATORS[request.param]
    with dl.set_grad_enabled(not inside):
        yield make(), inside
        assert is_tracking() is not inside


def test_a_generator_has_the_mode_only_while_it_runs(decorator_and_mode):
    (decorator, inside), seen = decorator_and_mode, []

    @decorator
    def generate():
        try:
            sent = yield is_tracking()
            yield sent, is_tracking()
        except KeyError:
            yield "caught", is_tracking()
        finally:
            seen.append(is_tracking())
        return "returned"

    assert inspect.isgeneratorfunction(generate) and generate.__name__ == "generate"
    closed, finished = generate(), generate()
    assert next(closed) is inside and is_tracking() is not inside
    assert closed.send(7) == (7, inside)
    assert closed.throw(KeyError()) == ("caught", inside)
    closed.close()
    next(finished), next(finished)
    with pytest.raises(StopIteration, match="returned"):
        next(finished)
    assert seen == [inside, inside]


def test_a_coroutine_does_not_lend_its_mode_to_other_tasks(decorator_and_mode):
    decorator, inside = decorator_and_mode

    async def observe():
        before = is_tracking()
        await asyncio.sleep(0)
        return [before, is_tracking()]

    async def both():
        return await asyncio.gather(decorator(observe)(), observe())

    assert asyncio.run(both()) == [[inside] * 2, [not inside] * 2]


def test_an_async_generator_has_the_mode_only_while_it_runs(decorator_and_mode):
    (decorator, inside), seen = decorator_and_mode, []

    @decorator
    async def generate():
        try:
            await asyncio.sleep(0)
            sent = yield is_tracking()
            yield sent, is_tracking()
        except KeyError:
            yield "caught", is_tracking()
        finally:
            await asyncio.sleep(0)
            seen.append(is_tracking())

    async def consume():
        items = generate()
        assert await anext(items) is inside and is_tracking() is not inside
        assert await items.asend(7) == (7, inside)
        assert await items.athrow(KeyError()) == ("caught", inside)
        await items.aclose()
        assert [item async for item in generate()] == [inside, (None, inside)]

    asyncio.run(consume())
    assert seen == [inside, inside]


def test_a_block_that_a_generator_leaves_open_does_not_disturb_the_callers_blocks():
    @dl.no_grad()
    def generate():
        with dl.enable_grad():
            yield

    suspended = generate()
    with dl.no_grad():
        next(suspended)
    assert is_tracking()
    suspended.close()
    assert is_tracking()
