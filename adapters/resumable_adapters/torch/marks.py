"""Tells on a device whether a tensor's bytes are what they were, so that a frozen one need not cross the bus.

A mark is a multilinear hash: the sum of the 32-bit words, each times a random 64-bit key. Two contents get the same sum
for at most one key in 2**32, whatever they are, and a mark has several sums.
"""

from functools import lru_cache

import torch

_WORDS, _SUMS = 1 << 20, 3


@lru_cache(maxsize=16)
def _keys(device: torch.device) -> torch.Tensor:
    """They are drawn anew in each process, and from none of the program's generators."""
    generator = torch.Generator()
    generator.seed()
    with torch.inference_mode(False):
        return torch.randint(-(2**63), 2**63 - 1, (_WORDS + _SUMS,), generator=generator, device="cpu").to(device)


def mark(tensor: torch.Tensor) -> bytes | None:
    """None for one that does not lie in whole words, one after another."""
    is_plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    if not is_plain or tensor.nbytes % 4 or tensor.storage_offset() * tensor.itemsize % 4:
        return None
    keys, words = _keys(tensor.device), tensor.view(-1).view(torch.uint8).view(torch.int32)
    # Each sum takes the keys from one place further on.
    sums = [(part * keys[shift : shift + len(part)]).sum() for part in words.split(_WORDS) for shift in range(_SUMS)]
    return repr(torch.stack(sums).cpu().tolist()).encode()
