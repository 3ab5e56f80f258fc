"""The models and runs behind the fixtures. They use only documented names, so every release can run them."""

import numpy as np

import dlcore as dl
from dlcore import nn
from dlcore.nn import functional as F

_RNG = np.random.default_rng(0)
IMAGES = _RNG.integers(256, size=(48, 2, 9, 8), dtype=np.uint8)
LABELS = np.arange(48) % 3
SEQUENCES = _RNG.normal(size=(3, 4, 6)).astype(np.float32)
TOKENS = _RNG.integers(5, size=(3, 4))
LOGITS = _RNG.normal(size=(5, 3)).astype(np.float32)
CHANCES = _RNG.uniform(0.1, 0.9, size=(5, 3)).astype(np.float32)

# The arguments of each child of `every_layer`.
ARGUMENTS = {
    "images": (IMAGES[:6],),
    "sequences": (SEQUENCES,),
    "tokens": (TOKENS,),
    "lstm": (SEQUENCES,),
    "activations": (LOGITS,),
    "arithmetic": (LOGITS,),
    "logic": (LOGITS,),
    "named_activations": (LOGITS,),
    "cross_entropy": (LOGITS, LABELS[:5]),
    "nll": (LOGITS, LABELS[:5]),
    "bce": (CHANCES, CHANCES[::-1].copy()),
    **dict.fromkeys(["bce_with_logits", "mse", "l1", "smooth_l1", "huber"], (LOGITS, CHANCES)),
    "perceptron": (LOGITS[:, 0].copy(), (LABELS[:5] % 2).astype(np.float32)),
}


def _arithmetic(x):
    size = abs(x) + 1
    powers = x**2 - x**3 + x**4 / 5 + size**1.5 + x // 0.7 + x % 0.7
    return -powers * size.log() + x.exp() + x.expm1() + size.log1p() + size.sqrt() * x.detach()


def _logic(x):
    is_inside = ((x > -1) & (x <= 1)) | ~(x != 2) | (x == 3)
    clamped = x.clamp(-0.5, 0.5) + x.clamp(min=0.1) + x.clamp(max=0.2)
    return dl.where(is_inside, clamped, dl.maximum(x, x * x) + dl.minimum(x, x * x))


def _named_activations(x):
    smooth = F.silu(x) + F.gelu(x) + F.gelu(x, approximate="tanh") + F.softplus(x, 2) + F.softsign(x)
    return x.relu() + x.sigmoid() + x.tanh() + F.leaky_relu(x, 0.2) + F.elu(x, 0.5) + smooth


def every_layer(basic_block, bottleneck, residual):
    """A module whose children hold every built-in layer. The blocks of the ResNets are arguments."""
    children = {
        "images": nn.Sequential(
            nn.Standardize([120, 130], [70, 75]),
            nn.Conv2d(2, 4, (3, 2), padding="same", dilation=(1, 2), groups=2),
            nn.BatchNorm2d(4, eps=1e-3, momentum=None),
            nn.MaxPool2d(2, ceil_mode=True),
            *(basic_block(4, 8), bottleneck(8, 16, 2), nn.GroupNorm(2, 16), nn.Dropout2d(0.2)),
            residual(nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.Tanh()),
            nn.Sequential({"wide": nn.AdaptiveAvgPool2d((3, None)), "small": nn.AdaptiveMaxPool2d(2)}),
            *(nn.Flatten(), nn.Dropout(0.25), nn.BatchNorm1d(64, affine=False), nn.Sigmoid()),
            *(nn.Linear(64, 3, bias=False), nn.Identity(), nn.Unstandardize([3, 4, 5], [2, 1, 3])),
        ),
        "sequences": nn.Sequential(
            *(nn.Conv1d(4, 4, 2, padding=3), nn.MaxPool1d(2), nn.AvgPool1d(2, 1), nn.Dropout1d(0.1)),
            *(nn.AdaptiveAvgPool1d(3), nn.AdaptiveMaxPool1d(2), nn.LayerNorm((4, 2))),
        ),
        "tokens": nn.Embedding(5, 2, padding_idx=1),
        "lstm": nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True),
        "activations": nn.Sequential(
            *(nn.LeakyReLU(0.2), nn.ELU(0.5), nn.GELU("tanh"), nn.GELU(), nn.SiLU(), nn.Softplus(2)),
            *(nn.Softsign(), nn.ReLU(), nn.Softmax(1), nn.LogSoftmax(-1)),
        ),
        "arithmetic": nn.Pointwise(_arithmetic),
        "logic": nn.Pointwise(_logic),
        "named_activations": nn.Pointwise(_named_activations),
        "cross_entropy": nn.CrossEntropyLoss([1, 2, 3], label_smoothing=0.1),
        "nll": nn.NLLLoss(ignore_index=2),
        "bce": nn.BCELoss(),
        "bce_with_logits": nn.BCEWithLogitsLoss(),
        "mse": nn.MSELoss(reduction="sum"),
        "l1": nn.L1Loss(),
        "smooth_l1": nn.SmoothL1Loss(beta=0.5),
        "huber": nn.HuberLoss(delta=2),
        "perceptron": nn.PerceptronLoss(),
        "listed": nn.ModuleList([nn.Linear(2, 2).freeze()]),
    }
    model = nn.Module()
    for name, child in children.items():
        model.add_module(name, child)
    return model


def outputs_of(model):
    """The result of each child of `every_layer`, in evaluation mode."""
    results = {name: getattr(model.eval(), name)(*arguments) for name, arguments in ARGUMENTS.items()}
    return {name: (x[0] if isinstance(x, tuple) else x).numpy() for name, x in results.items()}


class CtrlC(dl.callbacks.Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_end(self, trainer, loss):
        self.steps -= 1
        if not self.steps:
            raise KeyboardInterrupt


def scripted_fit(run_dir, *callbacks):
    """A script's run that uses every kind of state that a checkpoint holds. Returns its trainer."""
    dl.manual_seed(3)
    model = nn.Sequential(
        *(nn.Standardize(), nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Tanh()),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(126, 3)),
    )
    trainer = dl.Trainer(
        model,
        nn.CrossEntropyLoss([1, 2, 3]),
        dl.optim.AdamW(model.parameters(), lr=0.01, ema_decay=0.9),
        schedule=dl.optim.OneCycle(),
        augment=[dl.augment.Flip()],
        metrics=[dl.metrics.TopK(2)],
        clip_norm=1.0,
        callbacks=[dl.callbacks.BestWeights(), dl.callbacks.EarlyStopping(), *callbacks],
    )
    trainer.fit((IMAGES, LABELS), epochs=3, batch_size=8, validation=0.25, run_dir=run_dir, resume=True)
    return trainer


class LateLayer(nn.Module):
    """Its first attribute starts as None, and its two layers have weights of one shape."""

    def __init__(self):
        super().__init__()
        self.late = None
        self.early = nn.Linear(3, 3)
        self.late = nn.Linear(3, 3)

    def forward(self, x):
        return self.late(self.early(x).tanh())


def late_layer_fit(run_dir, *callbacks):
    dl.manual_seed(0)
    model = LateLayer()
    optimizer = dl.optim.Adam(model.parameters(), 0.1)
    trainer = dl.Trainer(model, nn.MSELoss(), optimizer, callbacks=callbacks)
    trainer.fit((LOGITS, CHANCES), epochs=3, batch_size=2, run_dir=run_dir, resume=True)
    return trainer


def resnet_fit(run_dir, *callbacks):
    """A built-in ResNet, cut down to its first stage."""
    dl.manual_seed(0)
    model = dl.models.resnet18(3, (2, 9, 8))
    model.layer1 = model.layer1[:1]
    model.layer1[0].conv1, model.layer1[0].conv2 = (nn.Conv2d(64, 64, 1, groups=64) for _ in range(2))
    model.layer2 = model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(64, 3)
    optimizer = dl.optim.SGD(model.parameters(), 1e-3)
    trainer = dl.Trainer(model, nn.CrossEntropyLoss(), optimizer, callbacks=callbacks)
    trainer.fit((IMAGES, LABELS), epochs=1, batch_size=16, run_dir=run_dir, resume=True)
    return trainer


def with_ignored_settings():
    """Settings that format 1 saved, although they had no effect."""
    model = nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(4, 2, 3, padding=1))
    model[0].max_norm, model[1].padding_mode = 0.1, "circular"
    return model
