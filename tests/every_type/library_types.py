"""The types of PyTorch, pandas, Pillow and scikit-learn. See `python_types.py` for what a case is."""

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn import cluster, ensemble, linear_model, neural_network, pipeline, preprocessing
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils import data


def seeded(function):
    """Keeps a fault of one type from spreading through the global generator."""

    def with_seed(*arguments):
        rng = next(it for it in arguments if hasattr(it, "getrandbits"))
        torch.default_generator.manual_seed(rng.getrandbits(32))
        return function(*arguments)

    return with_seed


def listed(tensors):
    return [None if it is None else it.tolist() for it in tensors]


# Models


def halve(module, arguments):
    return (arguments[0] / 2, *arguments[1:])


def use_model(model, rng):
    """Changes its weights, gradients, buffers, hooks, attributes and mode."""
    if rng.random() < 0.3:
        model.train(not model.training)
    if rng.random() < 0.2:
        model.register_forward_pre_hook(halve)
    if rng.random() < 0.2:
        for parameter in (it for it in model.parameters() if it.grad is not None):
            parameter.data -= parameter.grad / 99
        model.zero_grad()
    model.calls = getattr(model, "calls", 0) + 1
    output = model(torch.randn(3, 2, 2))
    (output[0] if isinstance(output, tuple) else output).square().mean().backward()
    gradients = (parameter.grad for parameter in model.parameters())
    return model.training, model.calls, listed(model.state_dict().values()), listed(gradients)


MODELS = {
    "Linear": lambda: nn.Linear(2, 2),
    "Sequential": lambda: nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Dropout(0.3)),
    "LSTM": lambda: nn.LSTM(2, 1),
    "TransformerEncoderLayer": lambda: nn.TransformerEncoderLayer(2, 1, 2),
    "LazyLinear": lambda: nn.LazyLinear(2),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)),
}


def model_case(build):
    return lambda *_: build(), use_model


# Optimizers and schedulers


def weights():
    return [nn.Parameter(torch.randn(2, 2))]


def use_optimizer(optimizer, rng):
    (weight,) = optimizer.param_groups[0]["params"]
    target = torch.randn(2, 2)

    def closure():
        optimizer.zero_grad()
        loss = (weight - target).pow(4).sum()
        loss.backward()
        if isinstance(optimizer, optim.SparseAdam):
            weight.grad = weight.grad.to_sparse()
        return loss

    optimizer.step(closure)
    return weight.tolist()


OPTIMIZERS = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
}
OPTIONS = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2, "history_size": 3}}


def optimizer_case(name):
    return lambda *_: OPTIMIZERS[name](weights(), lr=0.01, **OPTIONS.get(name, {})), use_optimizer


def two_schedulers(optimizer):
    return [lr_scheduler.LinearLR(optimizer, 0.5), lr_scheduler.ExponentialLR(optimizer, 0.9)]


SCHEDULERS = {
    "ChainedScheduler": lambda it: lr_scheduler.ChainedScheduler(two_schedulers(it)),
    "ConstantLR": lambda it: lr_scheduler.ConstantLR(it, total_iters=9),
    "CosineAnnealingLR": lambda it: lr_scheduler.CosineAnnealingLR(it, 4),
    "CosineAnnealingWarmRestarts": lambda it: lr_scheduler.CosineAnnealingWarmRestarts(it, 2, 2),
    "CyclicLR": lambda it: lr_scheduler.CyclicLR(it, 0.001, 0.01, 2, mode="triangular2"),
    "ExponentialLR": lambda it: lr_scheduler.ExponentialLR(it, 0.9),
    "LambdaLR": lambda it: lr_scheduler.LambdaLR(it, lambda count: 1 / (count + 1)),
    "LinearLR": lambda it: lr_scheduler.LinearLR(it, total_iters=12),
    "MultiplicativeLR": lambda it: lr_scheduler.MultiplicativeLR(it, lambda count: 1 - count / 99),
    "MultiStepLR": lambda it: lr_scheduler.MultiStepLR(it, [2, 5, 9, 14, 20]),
    "OneCycleLR": lambda it: lr_scheduler.OneCycleLR(it, 0.01, total_steps=60),
    "PolynomialLR": lambda it: lr_scheduler.PolynomialLR(it, 30),
    "ReduceLROnPlateau": lambda it: lr_scheduler.ReduceLROnPlateau(it, factor=0.9, patience=1),
    "SequentialLR": lambda it: lr_scheduler.SequentialLR(it, two_schedulers(it), [7]),
    "StepLR": lambda it: lr_scheduler.StepLR(it, 3, 0.8),
    "SWALR": lambda it: optim.swa_utils.SWALR(it, 0.001),
}


def use_scheduler(scheduler, rng):
    weight = use_optimizer(scheduler.optimizer, rng)
    scheduler.step(*[rng.random()] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return weight, scheduler.get_last_lr()


def scheduler_case(build):
    return lambda *_: build(optim.SGD(weights(), 0.01, momentum=0.9)), use_scheduler


# Loaders


def own_generator():
    return torch.Generator().manual_seed(int(torch.randint(99, ())))


def rows():
    return data.TensorDataset(torch.randperm(6))


def distributed_loader():
    return data.DataLoader(dataset := rows(), 2, sampler=data.DistributedSampler(dataset, 2, 0))


LOADERS = {
    "DataLoader": lambda: data.DataLoader(rows(), 2, shuffle=True, generator=own_generator()),
    "DataLoader with weights": lambda: data.DataLoader(
        rows(), 2, sampler=data.WeightedRandomSampler(torch.rand(6), 4, generator=own_generator())
    ),
    "DataLoader with a DistributedSampler": distributed_loader,
}


def use_loader(loader, rng):
    if isinstance(loader.sampler, data.DistributedSampler):
        loader.sampler.set_epoch(loader.sampler.epoch + 1)
    return [batch.tolist() for (batch,) in loader]


def loader_case(build):
    return lambda *_: build(), use_loader


# pandas

COLUMNS = {
    "float": lambda: [0.5, np.nan, 2.0],
    "text": lambda: ["a", "é", None],
    "category": lambda: pd.Categorical(["b", "a", "b"], ["b", "a"], ordered=True),
    "nullable": lambda: pd.array([1, None, 3], "Int16"),
    "time": lambda: pd.date_range("2020-01-01", periods=3, tz="UTC"),
    "object": lambda: [(1,), "a", 2],
}
INDICES = {
    "RangeIndex": lambda: pd.RangeIndex(3),
    "index of text": lambda: pd.Index(["x", "z", "y"], name="key"),
    "MultiIndex": lambda: pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["run", "seed"]),
    "DatetimeIndex": lambda: pd.date_range("2020-01-01", periods=3),
}


def use_frame(frame, rng):
    column = rng.randrange(len(COLUMNS))
    frame.iat[rng.randrange(3), column] = frame.iat[rng.randrange(3), column]
    frame[f"loss {rng.randrange(3)}"] = [rng.random() for _ in range(3)]
    return frame.to_dict("list"), frame.dtypes.tolist(), frame.index


def frame_case(index):
    return lambda *_: pd.DataFrame({name: make() for name, make in COLUMNS.items()}, index()), use_frame


def use_series(series, rng):
    series[f"step {rng.randrange(9)}"] = rng.random()
    return series.to_dict(), series.name, series.dtype


# scikit-learn


def batch_for(rng):
    inputs = np.random.default_rng(rng.getrandbits(32)).normal(size=(8, 2))
    return inputs, inputs.sum(1)


def fit_again(model, rng):
    """What it says before the fit shows what the last one left."""
    inputs, targets = batch_for(rng)
    before = model.predict(inputs).tolist()
    if getattr(model, "warm_start", False):
        model.n_estimators += 1
    model.fit(inputs, targets)
    return before


def use_online(model, rng):
    inputs, targets = batch_for(rng)
    model.partial_fit(inputs, targets)
    return (model.transform if hasattr(model, "transform") else model.predict)(inputs).tolist()


ONLINE = {
    "SGDRegressor": lambda: linear_model.SGDRegressor(random_state=0, average=True),
    "MLPRegressor": lambda: neural_network.MLPRegressor(hidden_layer_sizes=[2], random_state=0),
    "MiniBatchKMeans": lambda: cluster.MiniBatchKMeans(2, random_state=0, n_init=1),
    "StandardScaler": preprocessing.StandardScaler,
}
REFITTED = {
    "RandomForestRegressor": lambda: ensemble.RandomForestRegressor(1, warm_start=True, random_state=0),
    "GradientBoostingRegressor": lambda: ensemble.GradientBoostingRegressor(
        n_estimators=1, subsample=0.8, warm_start=True, random_state=0
    ),
    "Pipeline": lambda: pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge()),
}


def online_case(build):
    return lambda *_: build(), use_online


def refitted_case(build):
    return lambda rng, _: build().fit(*batch_for(rng)), fit_again


def use_image(image, rng):
    image.putpixel((rng.randrange(3), rng.randrange(2)), (rng.randrange(256),) * 3)
    return image.mode, image.size, list(image.tobytes())


TORCH = {
    **{name: model_case(build) for name, build in MODELS.items()},
    **{name: optimizer_case(name) for name in OPTIMIZERS},
    **{name: scheduler_case(build) for name, build in SCHEDULERS.items()},
    **{name: loader_case(build) for name, build in LOADERS.items()},
    "torch.Generator": (lambda *_: own_generator(), lambda generator, _: torch.randn(1, generator=generator).item()),
}
CASES = {
    **{name: (seeded(make), seeded(use)) for name, (make, use) in TORCH.items()},
    **{f"DataFrame with {name}": frame_case(index) for name, index in INDICES.items()},
    "Image": (lambda *_: Image.new("RGB", (3, 2)), use_image),
    "Series": (lambda *_: pd.Series({"start": 0.0}, name="loss"), use_series),
    **{name: online_case(build) for name, build in ONLINE.items()},
    **{name: refitted_case(build) for name, build in REFITTED.items()},
}
