"""Decorators that make a class an immutable value. To a type checker it is then a frozen dataclass.

Real dataclasses would slow every call: defining one compiles several functions, which takes half a millisecond, and a
call defines twenty.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dataclasses import replace
    from typing import TypeVar

    from typing_extensions import dataclass_transform

    T = TypeVar("T")

    @dataclass_transform(frozen_default=True, eq_default=False)
    def value(cls: type[T]) -> type[T]: ...

    @dataclass_transform(frozen_default=True)
    def comparable(cls: type[T]) -> type[T]: ...

else:
    from operator import attrgetter

    def value(cls):
        """Make a class immutable, with its annotations as fields after its base's. An instance equals only itself."""
        inherited = getattr(cls, "_field_names", ())
        names = cls._field_names = tuple(dict.fromkeys((*inherited, *cls.__annotations__)))
        required = tuple(name for name in names if not hasattr(cls, name))  # As in a dataclass, these come first.
        defaults = tuple((name, getattr(cls, name)) for name in names if name not in required)
        count = len(names)

        def __init__(self, *args, **named):
            # Filled pair by pair, and not from another dictionary, this shares its keys with the other instances'.
            fields = self.__dict__
            fields |= defaults
            for position, argument in enumerate(args):
                fields[names[position]] = argument
            if named:
                fields |= named.items()
            if len(fields) != count or (len(args) < len(required) and not named.keys() >= set(required[len(args) :])):
                raise TypeError(f"{cls.__name__} has the fields {', '.join(names)}")

        cls.__init__ = __init__
        cls.__setattr__ = _refuse_assignment
        if "__repr__" not in vars(cls):
            cls.__repr__ = lambda self: f"{cls.__name__}{tuple(_field_values(self))}"
        return cls

    def comparable(cls):
        """Make a class a `value` whose instances equal, and hash like, any other with the same fields."""
        fields = attrgetter(*value(cls)._field_names)
        cls.__eq__ = lambda self, other: type(other) is cls and fields(self) == fields(other)
        cls.__hash__ = lambda self: hash(fields(self))
        return cls

    def replace(instance, /, **changes):
        """A copy of a value with some fields changed, like `dataclasses.replace`."""
        return type(instance)(*_field_values(instance), **changes)

    def _field_values(instance):
        """The values of an instance's fields, in the order in which they are declared."""
        return list(map(vars(instance).__getitem__, instance._field_names))

    def _refuse_assignment(instance, name, _):
        """The `__setattr__` of a value, which always raises AttributeError."""
        raise AttributeError(f"{type(instance).__name__}.{name} can't be changed")


__all__ = ["comparable", "replace", "value"]
