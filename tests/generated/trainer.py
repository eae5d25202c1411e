"""Draws one trainer, and the steps at which to kill it, from a seed."""

import random
import re
from dataclasses import dataclass, replace

from generated import bars, changes, holders, homes, laps, learners, loaded, loops, places, plain, shapes, timings
from generated.draft import Draft
from generated.places import State
from harness import LAUNCH

NAMES = ["alpha", "beta", "gamma", "delta"]
_HEAVY_IMPORT = re.compile(r"^(import|from) (torch|pandas|sklearn|gymnasium)", re.MULTILINE)
UNSAVABLE = " (cannot be saved)"


@dataclass(frozen=True)
class Trainer:
    files: dict[str, str]
    idioms: list[str]
    save_every: int
    kills: list[int]  # steps, counted from 0 over all epochs
    can_be_saved: bool = True
    is_coarse: bool = False  # its inner loop must give up its save points
    saves_in_background: bool = True
    #: What comes between `python` and the script, and the module if it is run as one.
    launcher: tuple[str, ...] = ()
    module: str | None = None
    #: Steps of a loop that is given no save points.
    unsaved_steps: frozenset[int] = frozenset()

    def last_save(self, kill):
        """The step that a rerun begins with."""
        step = kill - kill % self.save_every
        while step in self.unsaved_steps and step - 1 in self.unsaved_steps:
            step -= 1
        return step

    @property
    def can_be_exact(self):
        return self.can_be_saved and not self.is_coarse

    @property
    def imports(self):
        """Which of the harness's servers has done this trainer's imports."""
        return "libraries" if any(map(_HEAVY_IMPORT.search, self.files.values())) else "python"


def generate(seed, is_unchanged=False):
    """One that `is_unchanged` wraps no loop. It is started by `resumable run`, or has the decorator alone."""
    rng = random.Random(seed)
    draft = Draft(epochs=rng.randint(4, 5), steps=rng.randint(3, 5), is_one_loop=rng.random() < 0.25)
    draft.is_unchanged = is_unchanged
    has_torch, has_stream = rng.random() < 0.3, rng.random() < 0.03
    (learners.add_torch_learner if has_torch else learners.add_numpy_learner)(draft, rng)
    engine_rng = random.Random(f"loops {seed}")
    habits_rng = random.Random(f"habits {seed}")
    if engine_rng.random() < 0.5:
        loops.add_data(draft, engine_rng, has_torch)
    elif habits_rng.random() < 0.2:
        loops.use_data(draft, habits_rng.choice(laps.DATA), has_torch)
    for choices in changes.FOR_TORCH if has_torch else changes.FOR_NUMPY:
        if rng.random() < (0.6 if has_torch else 0.15):
            change, (epoch, where) = rng.choice(choices), _moment(rng)
            change.add_to(draft, epoch, where)
            draft.labels.append(f"{change.label} ({where} of epoch {epoch})")
    for name in NAMES[: rng.randint(1, 2) if has_torch else rng.randint(2, 4)]:
        _add_state(draft, rng, name, has_torch)
    _add_loads_and_laps(draft, habits_rng, has_torch)
    if has_stream:
        holder = rng.choice(holders.STREAMS + [holders.LIVE_LOADER] * has_torch)
        _add_state(draft, rng, "stream", has_torch, holder, timings.each_step)
    shape = rng.choice(shapes.FOR_ONE_LOOP if draft.is_one_loop else shapes.FOR_TWO_LOOPS)
    save_every, background = rng.choice([1, 2, 2, 3, 3, 4, 5, 7]), rng.random() < 0.8
    _add_around_the_loops(draft, engine_rng, has_torch)
    if draft.second_steps:  # so that the last save is known, whichever loop a kill falls in
        save_every, background = 1, False
    can_be_saved = not any(label.endswith(UNSAVABLE) for label in draft.labels)
    kills = _kills(rng, draft, save_every, can_be_saved)
    spelling = habits_rng.choice(bars.DROP_INS) if habits_rng.random() < 0.3 else bars.LOOP
    home = habits_rng.choice(homes.INSTALLED) if habits_rng.random() < 0.25 else homes.in_a_script
    if is_unchanged:
        return _unchanged(draft, random.Random(f"plain {seed}"), has_torch, shape, kills, can_be_saved, spelling, home)
    return lay_out(draft, shape, save_every, kills, background, can_be_saved, spelling, home)


def _unchanged(draft, rng, has_torch, shape, kills, can_be_saved, spelling, home):
    """It saves before every step, since only a wrapped loop has a `save_every`."""
    if rng.random() < 0.4:
        _add_state(draft, rng, "live", has_torch, rng.choice(holders.LIVE + [holders.LIVE_LOADER] * 2 * has_torch))
    if rng.random() < 0.25:
        loops.add_first_phase(draft, has_torch)
    trainer = lay_out(draft, shape, 1, kills, False, can_be_saved, spelling, home)
    is_installed = home is homes.all_in_an_installed_package
    has_the_decorator = shape is shapes.under_the_decorator and rng.random() < 0.5
    path = f"{homes.PACKAGE}/training.py" if is_installed else "train.py"
    unwrapper = plain.Unwrapper(rng, has_the_decorator)
    files = trainer.files | {path: unwrapper.source(trainer.files[path])}
    files = {name: source if name == path else plain.without_the_library(source) for name, source in files.items()}
    per_epoch = draft.steps + draft.second_steps
    validation = (step for step in range(draft.epochs * per_epoch) if step % per_epoch >= draft.steps)
    how = "the decorator alone" if has_the_decorator else "resumable run"
    return replace(
        trainer,
        files=files,
        idioms=[f"{how}, with {' in '.join(unwrapper.labels)}", *trainer.idioms],
        launcher=() if has_the_decorator else LAUNCH,
        module="lab.training" if is_installed and not has_the_decorator else None,
        unsaved_steps=frozenset(validation if "a validation loop" in draft.labels else ()),
    )


def _add_loads_and_laps(draft, rng, has_torch):
    if rng.random() < 0.35:
        _add_state(draft, rng, "loaded", has_torch, _weighted(rng, loaded.HOLDERS))
    if rng.random() < 0.1:
        holder = _weighted(rng, holders.CONTAINERS + holders.ARRAYS)
        _add_state(draft, rng, "guarded", has_torch, holder, place=rng.choice(places.WITH_A_LOAD))
    if rng.random() < 0.3:
        holder = _weighted(rng, laps.HOLDERS + laps.TORCH_HOLDERS * has_torch)
        _add_state(draft, rng, "lapped", has_torch, holder, rng.choice(timings.MANY_TIMES))


def _add_around_the_loops(draft, rng, has_torch):
    if rng.random() < 0.2:
        loops.add_wrapper(draft, rng)
    if not draft.is_one_loop and rng.random() < 0.4:
        loops.add_replayed_code(draft, rng, has_torch, "above")
    if not draft.is_one_loop and rng.random() < 0.4:
        loops.add_second_loop(draft, rng, has_torch)
        if rng.random() < 0.6:
            loops.add_replayed_code(draft, rng, has_torch, "between")


def lay_out(
    draft, shape, save_every, kills, background=True, can_be_saved=True, spelling=bars.LOOP, home=homes.in_a_script
):
    options = "'run', bar='none'" + ("" if background else ", background=False")

    def script(imported_parts=""):
        return shape(shapes.Layout(draft, options, save_every, spelling, imported_parts))

    nesting = f"{'one loop' if draft.is_one_loop else 'two loops'} {_words(shape)}"
    idioms = [nesting, f"spelt with {spelling.label}, {_words(home)}", *draft.labels]
    return Trainer(home(draft, script), idioms, save_every, kills, can_be_saved, draft.is_coarse, background)


def _words(function):
    return function.__name__.replace("_", " ")


def _weighted(rng, choices):
    return rng.choices(choices, [choice.weight for choice in choices])[0]


def _moment(rng):
    """Early, so that most kills come after it."""
    return rng.choice([0, 1, 1, 2]), rng.choice(["above", "each_step", "below", "below"])


def _add_state(draft, rng, name, has_torch, holder=None, timing=None, place=None):
    in_reach = places.WITHOUT_TORCH + (places.TORCH * 2 if has_torch else [])
    holder = holder or _weighted(rng, holders.TORCH if has_torch and rng.random() < 0.5 else holders.WITHOUT_TORCH)
    timing = timing or rng.choice(timings.KEEP_THE_OBJECT if holder.is_made_once else timings.ALL)
    size = holder.choose_size(rng)
    state = State(name, holder, size, place or _weighted(rng, in_reach))
    label = f"{name}: {holder.label}{f' of {size}' if holder.thresholds else ''}, {state.place.label}, {_words(timing)}"
    if rng.random() < (0.15 if holder.view == "$x" else 0.6):
        state.alias = State(f"{name}_alias", holder, size, _weighted(rng, [p for p in in_reach if not p.function]))
        draft.set_up.append(state.alias.leave_unmade())
        label += f", with {'an alias' if holder.view == '$x' else 'a view'} in {state.alias.place.label}"
    timing(draft, state, *_moment(rng))
    draft.ending.append(state.close())
    for each in filter(None, [state, state.alias]):
        each.define(draft)
    must_be_made_again = holder.must_be_made_again and not draft.is_unchanged  # where a generator stands in for `cycle`
    is_lost = not holder.can_be_saved or (must_be_made_again and timing in timings.MAKE_ANOTHER)
    draft.labels.append(label + UNSAVABLE * is_lost)


def _kills(rng, draft, save_every, can_be_saved):
    """A few come before the first save, unless a warning is due: that may take a save."""
    total = draft.epochs * (draft.steps + draft.second_steps)
    first = 0 if rng.random() < 0.1 and can_be_saved else max(save_every, total // 3)
    return sorted(rng.sample(range(first, total), 2 if rng.random() < 0.25 else 1))
