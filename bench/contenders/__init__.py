"""Who takes part. Each library's module has `prepare(job, **options)`, which returns two things: a function
that does the task once, and the argument tuples to call it with, already in the form that suits it best.

For epochs on a GPU there is `prepare_epochs(job, pixels, labels, **options)`. It returns a function that
trains for a number of epochs, and gives an `Epoch` for each.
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

_WHOLE_STEP = {"as_graph": True, "channels_last": True}
GPU_PEERS = {name: peer for name, peer in PEERS.items() if peer.library == "pytorch"} | {
    peer.name: peer
    for peer in (
        Contender("torch-graph", "pytorch", {"as_graph": True}),
        Contender("torch-graph-channels-last", "pytorch", _WHOLE_STEP),
        Contender("torch-compiled-graph", "pytorch", _WHOLE_STEP | {"compile_mode": "default"}),
    )
}


def ours(device: str, subclass: bool = False, compiled_loop: bool = False) -> Contender:
    name = f"dlcore-{device}{'-subclass' * subclass}{'-compiled-loop' * compiled_loop}"
    options = {"device": device, "subclass": subclass}
    return Contender(name, "ours", options | {"compiled_loop": True} if compiled_loop else options)
