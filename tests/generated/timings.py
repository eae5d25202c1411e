"""When a piece of state changes. Each function adds one `State` to a draft; a one-off event comes in `epoch`."""


def each_step(draft, state, epoch, where):
    draft.set_up.append(state.make())
    draft.each_step += [state.update(), state.record()]


def each_step_but_read_each_epoch(draft, state, epoch, where):
    draft.set_up.append(state.make())
    draft.each_step.append(state.update())
    draft.below.append(state.record())


def above_the_inner_loop(draft, state, epoch, where):
    draft.set_up.append(state.make())
    draft.above.append(state.update())
    draft.each_step.append(state.record())


def below_the_inner_loop(draft, state, epoch, where):
    draft.set_up.append(state.make())
    draft.below += [state.update(), state.record()]


def once(draft, state, epoch, where):
    draft.set_up.append(state.make())
    draft.at_epoch(epoch, where, state.update())
    draft.ending.append(state.record())


def made_each_epoch(draft, state, epoch, where):
    draft.set_up.append(state.leave_unmade())
    draft.above.append(state.make())
    draft.each_step.append(state.update())
    draft.below.append(state.record())


def made_late(draft, state, epoch, where):
    draft.set_up.append(state.leave_unmade())
    draft.at_epoch(epoch, where, state.make())
    draft.each_step.append(state.if_made(state.update(), state.record()))


def replaced(draft, state, epoch, where):
    each_step(draft, state, epoch, where)
    draft.at_epoch(epoch, where, state.make())


def deleted(draft, state, epoch, where):
    draft.set_up.append(state.make())
    draft.each_step.append(state.if_made(state.update(), state.record()))
    draft.at_epoch(epoch, where, state.delete())


def changed_back(draft, state, epoch, where):
    """At a save the state may look untouched, although the code above the inner loop changes it."""
    draft.set_up.append(state.make())
    draft.above.append(state.update())
    draft.each_step.append(state.record())
    for each in range(epoch, draft.epochs - 1):
        draft.at_epoch(each, "each_step", state.reset())


KEEP_THE_OBJECT = [
    each_step,
    each_step,
    each_step_but_read_each_epoch,
    above_the_inner_loop,
    below_the_inner_loop,
    once,
]
MANY_TIMES = [each_step, each_step, each_step_but_read_each_epoch, made_each_epoch, made_late, replaced]
ALL = [*KEEP_THE_OBJECT, made_each_epoch, made_late, replaced, deleted, changed_back]
MAKE_ANOTHER = [made_each_epoch, made_late, replaced, changed_back]
