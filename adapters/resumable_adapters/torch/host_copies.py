"""A tensor's copy in host memory, which the next save may fill again."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from resumable.adapter import Array, empty_bytes
from resumable_adapters.torch import tensors

_LARGE = 1 << 20  # bytes
_MOST_PIECES = 4


def host_copy(like: Array, live: torch.Tensor, is_pinned: bool) -> "HostCopy":
    """It is yet to `take` the content."""
    is_flat = live.is_contiguous() and not live.is_conj() and not live.is_neg()
    kind = _Pieces if is_pinned and is_flat and live.nbytes >= _LARGE else HostCopy
    try:
        with torch.inference_mode(False):
            return kind(like, live, is_pinned)
    except RuntimeError as error:  # as PyTorch's allocators say it
        raise MemoryError(str(error)) from error


class HostCopy(Array):
    def __init__(self, like: Array, live: torch.Tensor, is_pinned: bool) -> None:
        super().__init__(like.kind, like.dtype, like.shape, like.meta)
        #: What a tensor must have in common with this one, to be copied into the same memory.
        self.form = like.dtype, like.shape, like.meta, is_pinned
        self._nbytes = live.nbytes
        self._allocate(live, is_pinned and live.is_cuda)

    def _allocate(self, live: torch.Tensor, is_pinned: bool) -> None:
        if is_pinned or not live.is_contiguous() or live.nbytes < _LARGE:
            # With the tensor's own strides, a copy from the device needs no room there.
            self._tensor = torch.empty_like(live, device="cpu", pin_memory=is_pinned)
        else:
            self._tensor = torch.from_numpy(empty_bytes(live.nbytes)).view(live.dtype).view(live.shape)

    def take(self, live: torch.Tensor) -> None:
        self._tensor.copy_(live)

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def bytes(self) -> NDArray[np.uint8]:
        return tensors.bytes_of(self._tensor)

    def chunks(self) -> Iterator[NDArray[np.uint8]]:
        return tensors.chunks_of(self._tensor)


def fill_again(spares: Sequence[Any], arrays: Sequence[Array], live: list[torch.Tensor]) -> bool:
    """Copies host tensors into their `spares` in one call. False, with nothing done, unless each one fits."""
    if set(map(type, spares)) != {HostCopy}:
        return False
    if [it.form for it in spares] != [(it.dtype, it.shape, it.meta, False) for it in arrays]:
        return False
    torch._foreach_copy_([it._tensor for it in spares], live)
    return True


class _Pieces(HostCopy):
    """PyTorch rounds pinned memory up to a power of two. In pieces of such sizes, little is wasted."""

    def _allocate(self, live: torch.Tensor, is_pinned: bool) -> None:
        self._counts = [size // live.itemsize for size in piece_sizes(live.nbytes)]
        self._pieces = [torch.empty(it, dtype=live.dtype, device="cpu", pin_memory=is_pinned) for it in self._counts]

    def take(self, live: torch.Tensor) -> None:
        for piece, part in zip(self._pieces, live.view(-1).split(self._counts)):
            piece.copy_(part)

    def bytes(self) -> NDArray[np.uint8]:
        return np.concatenate(list(self.chunks()))

    def chunks(self) -> Iterator[NDArray[np.uint8]]:
        return map(tensors.bytes_of, self._pieces)


def piece_sizes(count: int) -> list[int]:
    """Powers of two, and then the rest."""
    sizes: list[int] = []
    while count and len(sizes) < _MOST_PIECES - 1:
        sizes.append(1 << count.bit_length() - 1)
        count -= sizes[-1]
    return [*sizes, count] if count else sizes
