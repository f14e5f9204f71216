"""Integers that write down, as C++, what Python does with them. See tracing.py."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

# A loop that only a Number bounds would never end.
_MOST_TESTS = 400
_LONGEST_TEST = 2000

MOST_INT = 2**31 - 1
_BOUNDS = (-(2**62), 2**62)


class NeedsValue(BaseException):
    """Not an Exception, so that no handler in the traced function takes it."""


@dataclass
class Run:
    """One call of a function. It takes the turns that it is told to, and from there on yes."""

    told: Sequence[bool]
    path: dict[str, bool] = field(default_factory=dict)  # each C++ test, with its answer
    bounds: dict[str, tuple[int, int]] = field(default_factory=dict)  # of Numbers, by their text

    def field(self, text: str) -> Number:
        """The Number of a C++ int."""
        number = Number(self, f"Int({text})")
        self.bounds[number.text] = (-MOST_INT - 1, MOST_INT)
        return number

    def choose(self, test: str) -> bool:
        turn = len(self.path)
        return self.path.setdefault(test, self.told[turn] if turn < len(self.told) else True)

    def decide(self, test: str) -> bool:
        if len(self.path) > _MOST_TESTS or len(test) > _LONGEST_TEST:
            raise NeedsValue
        return self.choose(test)

    def at_most(self, text: str, limit: int) -> bool:
        """Keeps bounds, so that a chain of tests has a branch for each range and no more."""
        low, high = self.bounds.get(text, _BOUNDS)
        if not low <= limit < high:
            return limit >= high
        answer = self.decide(f"{text} <= {limit}")
        self.bounds[text] = (low, limit) if answer else (limit + 1, high)
        return answer

    def equals(self, text: str, value: int) -> bool:
        low, high = self.bounds.get(text, _BOUNDS)
        if low == high or not low <= value <= high:
            return low == value == high
        answer = self.decide(f"{text} == {value}")
        if answer:
            self.bounds[text] = (value, value)
        return answer


def _operator(on_ints: str, on_reals: str = "") -> tuple[Any, Any]:
    def forward(self: Number, other: object) -> Number:
        return self.combine(on_ints, on_reals, self, other)

    def backward(self: Number, other: object) -> Number:
        return self.combine(on_ints, on_reals, other, self)

    return forward, backward


class Number:
    """A C++ expression that stands for a Python int, or for a float if it is ``is_real``."""

    def __init__(self, run: Run, text: str, is_real: bool = False) -> None:
        self.run, self.text, self.is_real = run, text, is_real

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if self.is_real else int  # for isinstance()

    def combine(self, on_ints: str, on_reals: str, *operands: object) -> Number:
        if not all(isinstance(operand, int | float) for operand in operands):
            raise NeedsValue
        is_real = not on_ints or any(isinstance(operand, float) for operand in operands)
        if is_real and not on_reals:
            raise NeedsValue
        texts = (x.text if type(x) is Number else f"({x + 0!r})" for x in operands)  # type: ignore[operator]
        return Number(self.run, (on_reals if is_real else on_ints).format(*texts), is_real)

    __add__, __radd__ = _operator("({} + {})", "({} + {})")
    __sub__, __rsub__ = _operator("({} - {})", "({} - {})")
    __mul__, __rmul__ = _operator("({} * {})", "({} * {})")
    __truediv__, __rtruediv__ = _operator("", "(double({}) / {})")
    __floordiv__, __rfloordiv__ = _operator("floor_div({}, {})")
    __mod__, __rmod__ = _operator("floor_mod({}, {})")
    __pow__, __rpow__ = _operator("power({}, {})")
    __lshift__, __rlshift__ = _operator("({} * power(2, {}))")
    __rshift__, __rrshift__ = _operator("floor_div({}, power(2, {}))")
    __and__, __rand__ = _operator("({} & {})")
    __or__, __ror__ = _operator("({} | {})")
    __xor__, __rxor__ = _operator("({} ^ {})")

    def __divmod__(self, other: object) -> tuple[Any, Any]:
        return self // other, self % other

    def __neg__(self) -> Any:
        return 0 - self

    def __pos__(self) -> Number:
        return self

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __floor__(self) -> Number:
        return Number(self.run, f"floor_of({self.text})") if self.is_real else self

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def bit_length(self) -> Number:
        return Number(self.run, f"bit_length({self.text})")

    def _test(self, symbol: str, other: object) -> bool:
        if not self.is_real and type(other) in (int, bool):
            decide = self.run.equals if symbol == "==" else self.run.at_most
            return decide(self.text, other - (symbol == "<"))  # type: ignore[operator]
        template = f"{{}} {symbol} {{}}"
        return self.run.decide(self.combine(template, template, self, other).text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | float) and self._test("==", other)

    def __le__(self, other: object) -> bool:
        return self._test("<=", other)

    def __lt__(self, other: object) -> bool:
        return self._test("<", other)

    def __ge__(self, other: object) -> bool:
        return not self < other

    def __gt__(self, other: object) -> bool:
        return not self <= other

    def __bool__(self) -> bool:
        return self != 0

    def _needs_value(self, *_: object) -> Any:
        raise NeedsValue

    __hash__ = __index__ = __int__ = __float__ = __round__ = __trunc__ = _needs_value
    __str__ = __repr__ = __format__ = __getattr__ = _needs_value
