"""Settings and events are dataclasses that share their methods.

A frozen dataclass compiles six functions of its own, which for all of these would be half the time of `import seawall`.
"""

from dataclasses import FrozenInstanceError, dataclass
from typing import NoReturn, dataclass_transform


@dataclass_transform(frozen_default=True)
class Record:
    """A subclass is a dataclass with no need of the decorator. Only type checkers keep it from being changed."""

    def __init_subclass__(cls) -> None:
        # A generated `__init__` assigns its fields, which `Frozen` forbids.
        dataclass(cls, init=cls.__setattr__ is object.__setattr__, repr=False, eq=False)

    def __repr__(self) -> str:
        return f"{type(self).__qualname__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


class Frozen(Record):
    """Cannot be changed at all. It is made with keywords, or by an `__init__` that checks them and passes them on."""

    def __init__(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise FrozenInstanceError(f"cannot change {name}: make a new {type(self).__name__}")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)
