"""Ways to look at a value of the program's that run none of its code, or that cannot fail."""

from typing import Any

#: Python refuses to write an integer of over 4,300 digits in decimal.
_MOST_DECIMAL_BITS = 14_280


def is_a(value: Any, kind: Any) -> bool:
    """`isinstance` would go on to ask for `__class__`, at which a lazy proxy loads its target, or raises."""
    return issubclass(type(value), kind)


def is_orderly(value: Any) -> bool:
    """Whether its class (or itself, if it is one) can be hashed and compared. A metaclass may forbid that."""
    cls = value if issubclass(type(value), type) else type(value)
    if type(cls) is type:
        return True
    try:
        return cls in {cls} and cls not in (None,)
    except Exception:
        return False


def defines(cls: type, name: str) -> bool:
    """`hasattr` would go on to ask the metaclass, which may claim to have any name, or raise."""
    if type(cls) is type:  # the usual case, and much quicker
        return hasattr(cls, name)
    return any(name in vars(base) for base in cls.__mro__)


def class_member(cls: type, name: str) -> Any:
    """What a class or one of its bases holds under a name, or None."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def is_huge(number: int) -> bool:
    return number.bit_length() > _MOST_DECIMAL_BITS


def text_of(value: Any, convert: Any = repr) -> str:
    """`convert(value)`. For a value that has no such text, the name of its type."""
    try:
        return str(convert(value))
    except Exception:
        return f"<{type(value).__name__}>"
