"""Immutable values and enumerations. To a type checker they are frozen dataclasses, and those of `enum`.

Defining one real dataclass compiles several functions, which takes half a millisecond, and a call defines twenty.
`enum` takes two milliseconds to load and use.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dataclasses import replace
    from enum import Enum, auto
    from typing import TypeVar

    from typing_extensions import dataclass_transform

    T = TypeVar("T")

    @dataclass_transform(frozen_default=True, eq_default=False)
    def value(cls: type[T]) -> type[T]: ...

    @dataclass_transform(frozen_default=True)
    def comparable(cls: type[T]) -> type[T]: ...

else:
    from operator import attrgetter

    auto = object

    class Enum:
        """Each `auto()` of a subclass becomes its one instance of that name."""

        def __init_subclass__(cls):
            for name in [name for name, member in vars(cls).items() if type(member) is auto]:
                setattr(cls, name, cls(name))

        def __init__(self, name):
            self.name = name

        def __repr__(self):
            return f"{type(self).__name__}.{self.name}"

    def value(cls):
        """A class whose annotations are its fields, after those of its base. An instance equals only itself."""
        names = cls._field_names = tuple(dict.fromkeys((*getattr(cls, "_field_names", ()), *cls.__annotations__)))
        allowed, defaults = frozenset(names), {name: getattr(cls, name) for name in names if hasattr(cls, name)}
        count = len(names)

        def __init__(self, *args, **named):
            fields = self.__dict__
            fields |= defaults
            for number, one in enumerate(args):
                fields[names[number]] = one
            fields |= named
            if len(fields) != count or (named and not allowed.issuperset(named)):
                raise TypeError(f"{cls.__name__} has the fields {', '.join(names)}")

        cls.__init__, cls.__setattr__ = __init__, _refuse
        if "__repr__" not in vars(cls):
            cls.__repr__ = lambda self: f"{cls.__name__}{tuple(_contents(self))}"
        return cls

    def comparable(cls):
        """A value that equals, and hashes like, any other with the same fields."""
        fields = attrgetter(*value(cls)._field_names)
        cls.__eq__ = lambda self, other: type(other) is cls and fields(self) == fields(other)
        cls.__hash__ = lambda self: hash(fields(self))
        return cls

    def replace(one, /, **changes):
        return type(one)(*_contents(one), **changes)

    def _contents(one):
        return [*map(vars(one).__getitem__, one._field_names)]

    def _refuse(one, name, _):
        raise AttributeError(f"{type(one).__name__}.{name} can't be changed")


__all__ = ["Enum", "auto", "comparable", "replace", "value"]
