"""Settings and events are dataclasses that share their methods.

A frozen dataclass compiles six functions of its own, which for all of these would be half the time of `import seawall`.
"""

from dataclasses import FrozenInstanceError, dataclass, fields
from operator import attrgetter
from typing import ClassVar, NoReturn, dataclass_transform


@dataclass_transform(frozen_default=True)
class Record:
    """A subclass is a dataclass with no need of the decorator. Only type checkers keep it from being changed."""

    _names: ClassVar[tuple[str, ...]]
    _type_and_values: ClassVar["attrgetter[object]"]

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        # A generated `__init__` assigns its fields, which `Frozen` forbids.
        dataclass(cls, init=cls.__setattr__ is object.__setattr__, repr=False, eq=False)
        cls._names = tuple(field.name for field in fields(cls))  # type: ignore[arg-type]
        cls._type_and_values = attrgetter("__class__", *cls._names)

    def __repr__(self) -> str:
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self._names)})"

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return self._type_and_values(self) == self._type_and_values(other)

    def __hash__(self) -> int:
        return hash(self._type_and_values(self))


class Frozen(Record):
    """Cannot be changed at all. It is made with keywords, or by an `__init__` that checks them and passes them on."""

    def __init__(self, **values: object) -> None:
        for name, value in values.items():
            if name not in self._names:
                raise TypeError(f"{type(self).__name__} has no field {name!r}")
            object.__setattr__(self, name, value)
        if missing := [name for name in self._names if not hasattr(self, name)]:
            raise TypeError(f"{type(self).__name__} needs {missing}")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise FrozenInstanceError(f"cannot change {name}: make a new {type(self).__name__}")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)
