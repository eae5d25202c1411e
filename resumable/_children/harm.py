"""Whether a signal to the whole job may have changed what any of the program's children gives back."""

from __future__ import annotations

from collections.abc import Collection

from resumable._children import helpers
from resumable._children.witness import Process, children_of


def matters(child: Process, helper_programs: Collection[str]) -> bool:
    return not helpers.is_helper(child) and not any(name in child.command for name in helper_programs)


def is_harmed(before: list[Process], after: list[Process], number: int, helper_programs: Collection[str]) -> bool:
    """Compares a census from before the signal with one from after it. In doubt, the answer is yes."""
    mask = 1 << (number - 1)
    earlier, later = ({child.key: child for child in census[1:]} for census in (before, after))
    gone = [child for key, child in earlier.items() if key not in later]
    if _has_collected_a_child(before[0], after[0], gone, helper_programs):
        return True
    for key, child in (later | earlier).items():  # the earlier look, since a zombie no longer has its command
        if not matters(child, helper_programs) or (key in earlier and child.is_zombie):
            continue
        if key not in later or not _is_untouched(later[key], mask):
            return True
        if later[key].collected != child.collected:  # it has lost a child of its own, as a fork server may
            return True
        # A process that has caught the signal may have let go of its handler, on its way out.
        if not child.ignored & mask and (key not in earlier or child.caught & mask):
            return True
    return False


def _has_collected_a_child(before: Process, after: Process, gone: list[Process], programs: Collection[str]) -> bool:
    """This finds a child that was too short-lived to be in either census."""
    explained = helpers.collected_from_helpers(before.collected, after.collected)
    for child in gone:
        if not helpers.is_helper(child) and not matters(child, programs):
            explained += child.faults + child.collected
    return after.collected - before.collected > explained


def _is_untouched(process: Process, mask: int) -> bool:
    """A process that catches a signal counts as touched: a solver may answer with its best so far."""
    if process.is_zombie or (process.caught | process.pending) & mask:
        return False
    return all(_is_untouched(child, mask) for child in children_of(process.pid))
