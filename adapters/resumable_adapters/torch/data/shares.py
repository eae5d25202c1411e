"""How a loader shares out an epoch's samples, and so where a position lies with other ranks or another batch size."""

from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from resumable.adapter import Moved

#: Of a shape, what may differ while a position can still be found.
_MOVABLE = frozenset({"batch size", "own batch", "ranks", "workers", "length"})


def _is_accelerates(value: Any, name: str) -> bool:
    return (type(value).__module__, type(value).__name__) == ("accelerate.data_loader", name)


def share(loader: DataLoader[Any]) -> dict[str, Any]:
    """The `ranks` that take their batches in turn from one `order` of the samples. That is None if it is not known."""
    batches: Any = loader.batch_sampler
    size, ranks = getattr(batches, "batch_size", loader.batch_size), 1
    if _is_accelerates(batches, "BatchSamplerShard"):
        ranks = batches.num_processes
        size = size // ranks if batches.split_batches else size
        batches = batches.batch_sampler
    sampler: Any = batches.sampler if type(batches) is BatchSampler else None
    if type(sampler) is DistributedSampler:
        ranks *= sampler.num_replicas
    return {"batch size": size, "ranks": ranks, "order": _order(sampler)}


def is_the_same_on_any_ranks(loader: DataLoader[Any]) -> bool:
    """Whether its order follows from the epoch alone."""
    order = share(loader)["order"]
    return order is not None and not order.startswith("shuffled")


def _order(sampler: Any) -> str | None:
    if type(sampler) is SequentialSampler or (type(sampler) is DistributedSampler and not sampler.shuffle):
        return "unshuffled"
    if type(sampler) is DistributedSampler:
        return f"that of a DistributedSampler with seed {sampler.seed}"
    if _is_accelerates(sampler, "SeedableRandomSampler"):
        return f"that of Accelerate's sampler with seed {sampler.initial_seed}"
    if type(sampler) is RandomSampler:
        return f"shuffled by {'the global' if sampler.generator is None else 'its own'} generator"
    return None


def moved(then: dict[str, Any], now: dict[str, Any], index: int, ranks: tuple[int, int]) -> Moved | None:
    """It has no position yet."""
    differing = {name for name, was in then.items() if now.get(name, was) != was}
    if differing == {"workers"} and ranks[0] == ranks[1]:
        return Moved(index)
    is_at_an_end = index in (0, then["length"])
    is_known = is_at_an_end or (then.get("order") is not None and "order" not in differing)
    if not is_known or differing - _MOVABLE - {"order"} or (then.get("ranks"), now["ranks"]) != ranks:
        return None
    if not then["own batch"] or not now["own batch"]:
        return None
    old, new = (shape["own batch"] * shape["ranks"] for shape in (then, now))
    if index == then["length"]:
        return Moved(now["length"], keeps_steps=old == new)
    done, again = divmod(index * old, new)
    return Moved(done, keeps_steps=old == new, samples_again=again)
