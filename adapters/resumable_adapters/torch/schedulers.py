"""Schedulers of the learning rate."""

from collections.abc import Iterator
from functools import partial
from types import FunctionType
from typing import Any

from resumable.adapter import StatefulHandler

_SCALARS = (bool, int, float, str, tuple)
_NUMBERS = (int, float)


class SchedulerHandler(StatefulHandler):
    blind_attributes = frozenset({"step", "get_last_lr", "get_lr", "last_epoch"})

    def state(self) -> dict[str, Any]:
        # A function comes from the program, and `load_state_dict` leaves alone what it is not given.
        return {"state_dict": {key: it for key, it in self.target.state_dict().items() if not callable(it)}}

    def settings(self) -> dict[str, Any]:
        own = vars(self.target)
        found: dict[str, Any] = {key: it for key, it in own.items() if isinstance(it, _SCALARS) and key[0] != "_"}
        if milestones := own.get("milestones", own.get("_milestones")):
            found["milestones"] = sorted(milestones)
        if phases := own.get("_schedule_phases"):
            found["phases"] = [phase["end_step"] for phase in phases]
        functions = own.get("lr_lambdas", ())
        for place, function in enumerate(functions):
            if function not in functions[:place]:
                found |= {f"lr_lambdas[{place}].{name}": value for name, value in _numbers_of(function)}
        return found


def _numbers_of(function: Any) -> Iterator[tuple[str, Any]]:
    """What a function's schedule is set up by: the numbers in its code, and those that it names."""
    if type(function) is partial:
        named = {**{f"args[{place}]": it for place, it in enumerate(function.args)}, **function.keywords}
        yield from ((name, value) for name, value in named.items() if type(value) in _NUMBERS)
        function = function.func
    if type(function) is not FunctionType:
        return
    code = function.__code__
    yield "numbers", [it for it in (*code.co_consts, *(function.__defaults__ or ())) if type(it) in _NUMBERS]
    variables = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
    cells = zip(code.co_freevars, function.__closure__ or ())
    variables |= {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}
    for name, value in variables.items():
        if type(value) in _NUMBERS:
            yield name, value
        elif not callable(value):  # a config, as in `args.epochs`
            fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            keys = (key for key in (*code.co_names, *code.co_consts) if type(key) is str and key in fields)
            yield from ((f"{name}.{key}", fields[key]) for key in keys if type(fields[key]) in _NUMBERS)
