"""A compiled graph's conditions on its sizes, such as `s0 * s1 <= 4096`, as data. No text is ever evaluated."""

from importlib import import_module
from typing import Any

#: Where the operators come from. PyTorch's own come first, as some share a name with SymPy's.
_MODULES = ("torch.utils._sympy.functions", "sympy", "sympy.logic.boolalg")


def written(expression: Any) -> Any:
    """A number, the name of a size, or a list of an operator's name and its operands."""
    if expression.is_Symbol:
        return str(expression)
    if expression.is_Integer:
        return int(expression)
    if expression.is_Number:
        return float(expression)
    return [type(expression).__name__, *map(written, expression.args)]


def holds(condition: Any, sizes: dict[str, Any]) -> bool:
    """One that depends on anything but these sizes counts as met."""
    value = _value(condition, sizes)
    return value is None or bool(value)


def _value(expression: Any, sizes: dict[str, Any]) -> Any:
    sympy = import_module("sympy")
    match expression:
        case str():
            return sizes.get(expression)
        case int():
            return sympy.Integer(expression)
        case float():
            return sympy.Float(expression)
        case [str(name), *operands] if (operator := _operator(name)) is not None:
            values = [_value(it, sizes) for it in operands]
            return None if any(it is None for it in values) else operator(*values)
    return None


def _operator(name: str) -> Any:
    basic = import_module("sympy").Basic
    found = (vars(import_module(module)).get(name) for module in _MODULES)
    return next((it for it in found if isinstance(it, type) and issubclass(it, basic)), None)
