"""PyTorch trainers whose loops change the structure, or that use other libraries. Run as `structure_cases.py NAME`.

A case is called before each step with the trainer and the step's number. It returns what else is to be compared.
"""

import copy
import random
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import torch
import torch.ao.quantization as quantization
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler, swa_utils
from torch_cases import parts, report

import resumable
from resumable import loop

CHANGE_AT = 2


def once(change):
    return lambda trainer, step: change(trainer) if step == CHANGE_AT else None


@once
def new_optimizer_and_scheduler(trainer):
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1, momentum=0.9)
    trainer.scheduler = lr_scheduler.LambdaLR(trainer.optimizer, lambda step: 0.9**step)


@once
def new_head_in_a_new_group(trainer):
    trainer.model[2] = nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    trainer.model.insert(1, nn.PReLU())
    trainer.optimizer.add_param_group({"params": trainer.model[3].parameters(), "lr": 0.1})


def pruning_that_is_made_permanent(trainer, step):
    if step in (1, 3):
        prune.l1_unstructured(trainer.model[0], "weight", 0.3)
    if step == 6:
        prune.remove(trainer.model[0], "weight")


@once
def quantization_aware_training(trainer):
    trainer.model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    quantization.prepare_qat(trainer.model, inplace=True)


@once
def parametrization(trainer):
    parametrizations.weight_norm(trainer.model[0])
    trainer.optimizer = torch.optim.Adam(trainer.model.parameters())


def numbers_as_keys_of_optimizer_state(trainer, step):
    if step >= CHANGE_AT:
        entry = trainer.optimizer.state[0]
        entry["total"] = entry.get("total", 0) + step
        return entry["total"]


@once
def patched_step(trainer):
    step = trainer.optimizer.step
    trainer.optimizer.step = lambda: [step(), step()]


def late_weight_average(trainer, step):
    if step == CHANGE_AT:
        trainer.average = swa_utils.AveragedModel(trainer.model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    if step >= CHANGE_AT:
        trainer.average.update_parameters(trainer.model)
        return trainer.average.module[0].weight.tolist()


@once
def parameters_grown_in_place(trainer):
    first, _, last = trainer.model
    for parameter, axis in ((first.weight, 0), (first.bias, 0), (last.weight, 1)):
        parameter.data, parameter.grad = torch.cat([parameter.data, torch.randn_like(parameter)], axis), None
        del trainer.optimizer.state[parameter]


def free_parameter_that_grows(trainer, step):
    if step in (0, 4):
        trainer.points = nn.Parameter(torch.randn(2) if not step else trainer.points.detach().repeat(2))
        trainer.optimizer.add_param_group({"params": [trainer.points]})
    trainer.loss = lambda found, wanted: (found - wanted).square().mean() + trainer.points.square().sum()


def hooks_come_and_go(trainer, step):
    if step == 1:
        mask = (trainer.model[0].weight.abs() > 0.2).float()
        trainer.on_tensor = trainer.model[0].weight.register_hook(lambda gradient: gradient * mask)
        trainer.on_module = trainer.model[0].register_forward_hook(lambda module, inputs, output: output * 2)
    if step == 4:
        trainer.model[0].register_forward_hook(lambda module, inputs, output: output + 1)
    if step == 7:
        trainer.on_tensor.remove()
        trainer.on_module.remove()


@once
def swapped_loss(trainer):
    trainer.loss = nn.functional.l1_loss


def kept_state_dicts_stay_aliases(trainer, step):
    if step == CHANGE_AT:
        trainer.kept = trainer.optimizer.state_dict(), trainer.model.state_dict(), trainer.model[0].weight.data[1]
        trainer.kept += (torch.rand(3).max(0),)
    if step >= CHANGE_AT:
        return repr(trainer.kept)


class Master(torch.optim.Optimizer):
    """Keeps fp32 momentum for weights of any dtype."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros(parameter.shape))
            parameter.data -= momentum.mul_(0.9).add_(parameter.grad.float(), alpha=0.01).to(parameter.dtype)

    def load_state_dict(self, state):
        super().load_state_dict(state)


def full_precision_state_on_half_precision_weights(trainer, step):
    if step is None:
        trainer.model.bfloat16().register_forward_pre_hook(lambda module, inputs: inputs[0].bfloat16())
        trainer.optimizer = Master(trainer.model.parameters())
    return [state["momentum"].tolist() for state in trainer.optimizer.state.values()]


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.state, self.param_groups, self.defaults = inner, inner.state, inner.param_groups, {}
        self.step, self.zero_grad = inner.step, inner.zero_grad

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def optimizer_inside_an_optimizer(trainer, step):
    if step is None:
        trainer.optimizer = Lookahead(trainer.optimizer)
    trainer.optimizer.param_groups[0]["lr"] *= 0.8


def buffer_shaped_on_first_use(trainer, step):
    if step is None:
        return trainer.model.register_buffer("mean", torch.zeros(1))
    trainer.model.mean = 0.9 * trainer.model.mean + torch.rand(3)
    return trainer.model.mean.tolist()


def frozen_copy_and_frozen_tensor(trainer, step):
    if step is None:
        trainer.scale, trainer.teacher = torch.ones(1, requires_grad=True), None
        trainer.model[0].weight._seen = torch.zeros(1)
    if step == CHANGE_AT:
        trainer.teacher = copy.deepcopy(trainer.model).requires_grad_(False)
        trainer.scale.requires_grad_(False)
    trainer.model[0].weight._seen += 1
    kind = trainer.teacher and type(trainer.teacher[0].weight).__name__
    return kind, trainer.scale.requires_grad, trainer.model[0].weight._seen.item()


def global_generators_held_late(trainer, step):
    if step == CHANGE_AT:
        trainer.draws = np.random.normal, random.random, torch.default_generator
    if step >= CHANGE_AT:
        return trainer.draws[0](), trainer.draws[1](), torch.rand(1, generator=trainer.draws[2])


def channels_last_from_some_step_on(trainer, step):
    if step == 0:
        trainer.model.register_buffer("image", torch.zeros(1, 2, 3, 3))
    if step == CHANGE_AT:
        trainer.model.to(memory_format=torch.channels_last)
    return trainer.model.image.stride()


class Decay:
    def __init__(self, trainer):
        self.layers, self.trainer = [trainer.model[1]], weakref.proxy(trainer.model)

    def state_dict(self):
        return {"layers": self.layers}

    def load_state_dict(self, state):
        self.__dict__.update(state)


def state_dict_that_holds_layers(trainer, step):
    if step is None:
        trainer.decay = Decay(trainer)
    trainer.decay.layers[0].p *= 0.8


class WithoutHead(nn.Sequential):
    def state_dict(self, **options):
        return {key: it for key, it in super().state_dict(**options).items() if not key.startswith("2.")}


def state_dict_that_leaves_out_parameters(trainer, step):
    if step is None:
        trainer.model = WithoutHead(*trainer.model)
    return trainer.model[2].weight.tolist()


# Other libraries


def simulator(trainer, step):
    import gymnasium

    if step is None:
        trainer.envs = gymnasium.wrappers.vector.NormalizeObservation(gymnasium.make_vec("CartPole-v1", 2, "sync"))
        trainer.envs.action_space.seed(0)
        return trainer.envs.reset(seed=0)[0].tolist()
    return [trainer.envs.step(trainer.envs.action_space.sample())[0].tolist() for _ in range(9)]


def estimators(trainer, step):
    from sklearn import ensemble, linear_model

    x = np.random.randn(9, 3)
    if step is None:
        trainer.linear = linear_model.SGDClassifier(random_state=0)
        trainer.forest = ensemble.RandomForestRegressor(1, warm_start=True)
        return None
    trainer.linear.partial_fit(x, x[:, 0] > 0, classes=[False, True])
    trainer.forest.set_params(n_estimators=step + 1).fit(x, x[:, 0])
    return trainer.linear.coef_.tolist(), trainer.forest.predict(x).tolist()


def tables(trainer, step):
    import pandas as pd

    if step is None:
        trainer.filled = trainer.alias = pd.DataFrame({"score": np.zeros(9), "name": "none"})
        trainer.grown = pd.DataFrame()
        return None
    trainer.filled.loc[step] = [np.random.rand(), f"step {step}"]
    trainer.grown = pd.concat([trainer.grown, pd.DataFrame([{"step": step, "name": str(step)}])], ignore_index=True)
    return trainer.alias.to_dict(), trainer.grown.to_dict()


def average_that_is_swapped_in(trainer, step):
    from torch_ema import ExponentialMovingAverage

    if step is None:
        trainer.average = ExponentialMovingAverage(trainer.model.parameters(), 0.9)
    trainer.average.update()
    with trainer.average.average_parameters():
        return trainer.model[0].bias.tolist()


def eight_bit_optimizer(trainer, step):
    from torchao.optim import AdamW8bit

    if step is None:
        torch.compile = lambda function, **options: function  # it would compile its step, which takes a minute
        trainer.model = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 1))
        trainer.optimizer = AdamW8bit(trainer.model.parameters())
    return [type(state["exp_avg"]).__name__ for state in trainer.optimizer.state.values()]


def metric_tracker(trainer, step):
    import torchmetrics

    if step is None:
        trainer.tracker = torchmetrics.MetricTracker(torchmetrics.MeanSquaredError())
        return None
    if step % 2 == 0:
        trainer.tracker.increment()
    trainer.tracker.update(torch.rand(3), torch.rand(3))
    return trainer.tracker.compute_all().tolist()


def stage_with_its_own_generator(trainer, step):
    import webdataset

    if step is None:
        trainer.stage = webdataset.filters.detshuffle(bufsize=3, initial=3, seed=1)
    return list(trainer.stage.run(iter(range(6))))


def output_of_a_language_model(trainer, step):
    from transformers import GPT2Config, GPT2LMHeadModel

    if step is None:
        config = GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
        trainer.language, trainer.output = GPT2LMHeadModel(config), None
    with torch.no_grad():
        cache = copy.deepcopy(trainer.output and trainer.output.past_key_values)
        trainer.output = trainer.language(torch.randint(9, (1, 1)), past_key_values=cache)
    return trainer.output.logits.tolist()


if __name__ == "__main__":
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model, optimizer, loader = parts()
    trainer = SimpleNamespace(model=model, optimizer=optimizer, scheduler=None, loss=nn.functional.mse_loss)
    case, readings = globals()[sys.argv[1]], []
    if "set_up" in sys.argv:
        case(trainer, None)
    with resumable.Run("run", bar="none"):
        for epoch in loop(range(4), "epoch"):
            for batch, (x, y) in enumerate(loop(loader, "train")):
                readings.append(case(trainer, 2 * epoch + batch))
                trainer.optimizer.zero_grad()
                trainer.loss(trainer.model(x).float(), y).backward()
                trainer.optimizer.step()
                if trainer.scheduler:
                    trainer.scheduler.step()
    report([tensor for tensor in trainer.model.state_dict().values() if tensor is not None], readings)
