"""Trainers that only a real GPU can run. Run as `cuda_cases.py NAME`."""

import sys

import torch
from torch import nn

from resumable import Run, loop

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1)).cuda()
optimizer = torch.optim.Adam(model.parameters(), capturable=True)
x, side = torch.zeros(3, 4, device="cuda"), torch.cuda.Stream()


def step(model=model):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def captured_graph():
    """It keeps the addresses of all the optimizer's state, `step` too."""
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    with Run("run", bar="none"):
        for _ in loop(range(6)):
            x.copy_(torch.randn(3, 4))
            graph.replay()


def overwritten_outputs():
    compiled, first = torch.compile(model, backend="cudagraphs"), None
    with Run("run", bar="none"):
        for number in loop(range(6)):
            torch.compiler.cudagraph_mark_step_begin()
            output = compiled(x.normal_())
            output.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            first = output.detach() if number == 2 else first


def side_stream():
    """Each update is still queued at the save point that follows it."""
    torch.cuda.synchronize()
    with Run("run", bar="none", background=False), torch.cuda.stream(side):
        for _ in loop(range(6)):
            torch.cuda._sleep(10**8)
            x.normal_()
            step()
    torch.cuda.synchronize()


globals()[sys.argv[1]]()
print("result:", [it.tolist() for it in model.parameters()])
