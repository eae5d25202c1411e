"""Changes that the loops make to the structure of the learner."""

from dataclasses import dataclass

from generated.draft import fill


@dataclass(frozen=True)
class Change:
    """`code` runs in one epoch, and `undo` in the next."""

    label: str
    code: str
    undo: str = ""
    set_up: str = ""
    each_step: str = ""
    ending: str = ""
    definitions: str = ""

    def add_to(self, draft, epoch, where):
        draft.definitions.append(fill(self.definitions))
        draft.set_up.append(fill(self.set_up))
        draft.each_step.append(fill(self.each_step))
        draft.ending.append(fill(self.ending))
        draft.at_epoch(epoch, where, fill(self.code))
        if self.undo:
            draft.at_epoch(epoch + 1, where, fill(self.undo))


AUGMENTATIONS = [
    Change("swapped function", "augment = halve", definitions="def halve(x):\n    return x / 2"),
    Change("swapped lambda", "augment = lambda x: 0.9 * x"),
    Change("lambda with a default", "augment = lambda x, scale=random.uniform(0.5, 0.9): scale * x"),
    Change("function swapped and put back", "augment = abs", "augment = jitter"),
    Change(
        "swapped partial",
        "augment = functools.partial(shift, by=random.random())",
        definitions="def shift(x, by):\n    return x + by",
    ),
]

NUMPY_PARAMETERS = [
    Change("new optimizer", "optimizer = Momentum(0.01)"),
    Change(
        "optimizer of another class",
        "optimizer = Adagrad()",
        definitions="""
        class Adagrad:
            squares = 1e-8

            def step(self, weights, gradient):
                self.squares = self.squares + gradient**2
                weights -= 0.1 * gradient / np.sqrt(self.squares)
        """,
    ),
    Change("grown weights", "weights, optimizer.velocity = np.concatenate([weights, np.zeros(3)]), 0.0"),
    Change(
        "late weight average",
        "average = weights.copy()",
        set_up="average = None",
        each_step="if average is not None:\n    average += 0.1 * (weights - average)",
        ending="record('average', None if average is None else average.tolist())",
    ),
    Change("patched method", "optimizer.step = lambda weights, gradient: np.subtract(weights, gradient / 50, weights)"),
]

TORCH_PARAMETERS = [
    Change(
        "new optimizer",
        """
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.8, nesterov=True)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        """,
    ),
    Change("optimizer's state cleared", "optimizer.state.clear()"),
    Change("new scheduler", "scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)"),
    Change("new LambdaLR", "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 0.8**count)"),
    Change(
        "added group",
        """
        model.head.requires_grad_(True)
        optimizer.add_param_group({'params': model.head.parameters(), 'lr': 0.01})
        """,
        set_up="""
        model.head.requires_grad_(False)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        """,
    ),
    Change("frozen for an epoch", "model.head.requires_grad_(False)", "model.head.requires_grad_(True)"),
    Change(
        "replaced layer",
        "model.head = nn.Linear(6, 2)\noptimizer.add_param_group({'params': model.head.parameters()})",
    ),
    Change(
        "added layer",
        "model.body.append(nn.Linear(6, 6))\noptimizer.add_param_group({'params': model.body[-1].parameters()})",
    ),
    Change("pruning", "prune.l1_unstructured(model.body[0], 'weight', 0.4)"),
    Change(
        "pruning made permanent",
        "prune.random_unstructured(model.body[0], 'weight', 0.4)",
        "if prune.is_pruned(model):\n    prune.remove(model.body[0], 'weight')",
    ),
    Change("parametrization", "nn.utils.parametrizations.spectral_norm(model.body[0])"),
    Change(
        "late AveragedModel",
        "average = torch.optim.swa_utils.AveragedModel(model)",
        set_up="average = None",
        each_step="if average is not None:\n    average.update_parameters(model)",
        ending="record('average', average and [p.tolist() for p in average.parameters()])",
    ),
    Change(
        "late torch_ema",
        "average = torch_ema.ExponentialMovingAverage(model.parameters(), 0.9)",
        set_up="average = None",
        each_step="if average is not None:\n    average.update()",
        ending="record('average', average and [p.tolist() for p in average.shadow_params])",
    ),
    Change(
        "late teacher",
        "teacher = copy.deepcopy(model).eval()",
        set_up="teacher = None",
        ending="record('teacher', teacher and teacher(inputs).tolist())",
    ),
    Change(
        "kept state_dict",
        "kept = model.state_dict()",
        set_up="kept = {}",
        ending="record('kept', [tensor.tolist() for tensor in kept.values()])",
    ),
    Change(
        "grown parameter",
        "grow_prompts(model, optimizer)",
        definitions="""
        def grow_prompts(model, optimizer):
            old = model.prompts
            model.prompts = nn.Parameter(old.detach().repeat(2, 1) / 2)
            group = optimizer.param_groups[0]
            group['params'] = [model.prompts if p is old else p for p in group['params']]
            moments = optimizer.state.pop(old, {})
            optimizer.state[model.prompts] = {key: m.repeat(2, 1) if m.dim() else m for key, m in moments.items()}
        """,
    ),
]

_REMOVE_HOOK = {"undo": "if handle is not None:\n    handle.remove()", "set_up": "handle = None"}
_DAMP = "def damp(module, arguments, output):\n    return 0.8 * output"
TORCH_BEHAVIOUR = [
    Change("reshaped buffer", "model.centres = torch.cat([model.centres, torch.rand(1, 6) / 9])"),
    Change("swapped loss", "criterion = nn.SmoothL1Loss(beta=0.5)"),
    Change("loss swapped for a function", "criterion = nn.functional.l1_loss"),
    Change("swapped activation", "model.activation = nn.functional.softsign"),
    Change("replaced activation layer", "model.body[1] = nn.LeakyReLU(0.2)"),
    Change("dropout raised", "model.body[2].p = 0.4"),
    Change("forward hook added", "model.body.register_forward_hook(damp)", definitions=_DAMP),
    Change("pre-hook added", "model.body.register_forward_pre_hook(lambda module, arguments: arguments[0] / 2)"),
    Change(
        "forward hook added and removed",
        "handle = model.body.register_forward_hook(damp)",
        definitions=_DAMP,
        **_REMOVE_HOOK,
    ),
    Change(
        "forward hook removed",
        "handle.remove()",
        set_up="handle = model.body.register_forward_hook(damp)",
        definitions=_DAMP,
    ),
    Change(
        "gradient mask hooked in",
        "mask_gradient(model.body[0].bias)",
        definitions="""
        def mask_gradient(parameter):
            mask = (torch.randperm(len(parameter)) % 2).float()
            parameter.register_hook(lambda gradient: gradient * mask)
        """,
    ),
    Change("tensor hook added and removed", "handle = model.body[0].bias.register_hook(torch.neg)", **_REMOVE_HOOK),
    Change("tensor hook removed", "handle.remove()", set_up="handle = model.body[0].bias.register_hook(torch.neg)"),
]

#: A trainer takes at most one change from each list: two of one list may not make sense together.
FOR_NUMPY = [NUMPY_PARAMETERS, AUGMENTATIONS]
FOR_TORCH = [TORCH_PARAMETERS, TORCH_BEHAVIOUR + AUGMENTATIONS]
