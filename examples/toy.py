"""What the example trainers share: small data, a small network, and a hash of its weights."""

import hashlib

import torch
from torch import nn
from torch.utils.data import TensorDataset


def points(count):
    x = torch.randn(count, 8)
    return TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long())


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 2))


def digest(model):
    return hashlib.sha256(b"".join(t.cpu().numpy().tobytes() for t in model.state_dict().values())).hexdigest()[:16]
