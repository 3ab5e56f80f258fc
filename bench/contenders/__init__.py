"""Who takes part. Each library's module has `prepare(job, **options)`, which returns two things: a function
that does the task once, and the argument tuples to call it with, already in the form that suits it best.
"""

from bench.case import Contender

PEERS = {
    peer.name: peer
    for peer in (
        Contender("torch-eager", "pytorch"),
        Contender("torch-channels-last", "pytorch", {"channels_last": True}),
        Contender("torch-compiled", "pytorch", {"compile_mode": "default"}),
        Contender(
            "torch-compiled-channels-last", "pytorch", {"compile_mode": "default", "channels_last": True}
        ),
        Contender(
            "torch-reduce-overhead", "pytorch", {"compile_mode": "reduce-overhead", "channels_last": True}
        ),
        Contender("jax", "jax_jit"),
        Contender("onnxruntime", "onnx_runtime"),
    )
}


def ours(device: str, subclass: bool = False) -> Contender:
    name = f"dlcore-{device}{'-subclass' * subclass}"
    return Contender(name, "ours", {"device": device, "subclass": subclass})
