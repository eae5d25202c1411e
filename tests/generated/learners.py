"""The model that a trainer trains, and its data. A step turns the batch `x, y` into the loss `value`."""

from generated.draft import fill

NUMPY_DEFINITIONS = """
    class Momentum:
        def __init__(self, rate):
            self.rate, self.velocity = rate, 0.0

        def step(self, weights, gradient):
            self.velocity = 0.8 * self.velocity + gradient
            weights -= self.rate * self.velocity


    def jitter(x):
        return x + 0.01 * np.random.randn(*x.shape)
"""
NUMPY_SET_UP = """
    inputs = np.random.randn($rows, 3)
    targets = inputs.sum(1)
    weights, optimizer, augment = np.zeros(3), Momentum(0.02), jitter
"""
NUMPY_STEP = """
    features = np.tile(augment(x), len(weights) // 3)
    error = features @ weights - y
    optimizer.step(weights, features.T @ error / len(x))
    value = float(np.mean(error**2))
"""

TORCH_DEFINITIONS = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Dropout(0.1))
            self.head = nn.Linear(6, 1)
            self.prompts = nn.Parameter(torch.randn(2, 6) / 9)
            self.activation = torch.tanh
            self.register_buffer('centres', torch.zeros(1, 6))

        def forward(self, x):
            hidden = self.activation(self.body(x) + self.prompts.sum(0) - self.centres.sum(0))
            self.centres.lerp_(hidden.detach().mean(0), 0.1)
            return self.head(hidden)[:, 0]


    def jitter(x):
        return x + 0.01 * torch.randn_like(x)
"""
TORCH_SET_UP = """
    inputs = torch.randn($rows, 3)
    targets = inputs.sum(1)
    model, criterion, augment = Net(), nn.MSELoss(), jitter
    optimizer = torch.optim.$optimizer
    scheduler = torch.optim.lr_scheduler.$scheduler
"""
TORCH_STEP = """
    loss = criterion(model(augment(x)), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    value = loss.item()
"""
OPTIMIZERS = [
    "SGD(model.parameters(), 0.03, momentum=0.9)",
    "Adam(model.parameters(), 0.02)",
    "AdamW(model.parameters(), 0.02, amsgrad=True)",
    "RMSprop(model.parameters(), 0.01)",
]
SCHEDULERS = ["StepLR(optimizer, 3, 0.8)", "ExponentialLR(optimizer, 0.95)"]

BATCHES = "batches = [(inputs[i : i + 4], targets[i : i + 4]) for i in range(0, len(inputs), 4)]"
LOADER = "loader = DataLoader(TensorDataset(inputs, targets), batch_size=4, shuffle=True$more)"
#: By label: the set-up code, and what the inner loop iterates over.
SOURCES = {
    "range": (BATCHES, "range(len(batches))"),
    "list": (BATCHES, "batches"),
    "shuffled list": (BATCHES, "random.sample(batches, len(batches))"),
}
TORCH_SOURCES = SOURCES | {
    "DataLoader": (fill(LOADER, more=""), "loader"),
    "DataLoader with a generator": (fill(LOADER, more=", generator=torch.Generator().manual_seed(0)"), "loader"),
}


def add_numpy_learner(draft, rng):
    draft.definitions.append(fill(NUMPY_DEFINITIONS))
    draft.set_up.append(fill(NUMPY_SET_UP, rows=_rows(draft)))
    _add_source(draft, rng, SOURCES)
    draft.each_step.append(fill(NUMPY_STEP))
    draft.ending.append("record('model', weights.tolist())")


def add_torch_learner(draft, rng):
    draft.definitions.append(fill(TORCH_DEFINITIONS))
    choices = {"optimizer": rng.choice(OPTIMIZERS), "scheduler": rng.choice(SCHEDULERS)}
    draft.set_up.append(fill(TORCH_SET_UP, rows=_rows(draft), **choices))
    _add_source(draft, rng, TORCH_SOURCES)
    draft.each_step.append(fill(TORCH_STEP))
    rng.choice([draft.each_step, draft.below]).append("scheduler.step()")
    draft.ending.append("record('model', {key: tensor.tolist() for key, tensor in model.state_dict().items()})")


def _rows(draft):
    return 4 * draft.steps * (draft.epochs if draft.is_one_loop else 1)


def _add_source(draft, rng, sources):
    label = rng.choice(list(sources))
    set_up, draft.source = sources[label]
    draft.labels.append(f"over a {label}")
    draft.set_up.append(set_up)
    if label == "range":
        draft.each_step.append("x, y = batches[position]")
    else:
        draft.target = "(x, y)"
