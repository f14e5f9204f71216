"""One record for each kernel, and the family that is made of such records."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Generic

from .. import Family, Feature, Implementation, Kernel, P, Rule, Source, camel
from . import dims, rows, words
from .arguments import Call
from .capabilities import CAPABILITIES
from .dtypes import DTYPES


@dataclass(frozen=True)
class Wgmma:
    """A product on Hopper's tensor cores. Each shape needs a wrapper, which its unit gets."""

    dtype: str
    columns: int
    from_registers: bool  # its left operand, which is otherwise in shared memory


@dataclass(frozen=True)
class KernelLimit(Rule, Generic[P]):
    """Calls that a kernel cannot serve, and that go on to the next."""

    kind = "limit"
    applies: Callable[[P, frozenset[str]], bool]  # to a call's point and features


@dataclass(frozen=True)
class Record(Generic[P]):
    """A kernel template. Its functions take a folded point."""

    implementation: Implementation
    header: str
    launcher: str  # a function template of that header, which takes a unit's config
    accepts: Collection[str] = ()  # the features that it may be given
    beyond: Collection[KernelLimit[P]] = ()  # its family's usual limits that it is free of
    limits: Sequence[KernelLimit[P]] = ()  # any more of its own
    serves: Callable[[P], bool] = lambda _: True
    # A dataclass, whose fields become constants of the config: block_keys is kBlockKeys.
    tile: Callable[[P], Any] = lambda _: None
    constants: Callable[[P], Mapping[str, int]] = lambda _: {}  # any more of them
    products: Callable[[P], Iterable[Wgmma]] = lambda _: ()
    # Names a kernel that is preferred, for the calls that it accepts, to the point's general one.
    variant: str = ""


class RecordedFamily(Family[P]):
    """It declares ``calls`` and ``records``, from which its features and units follow."""

    template = "unit.j2"
    params: str  # the struct that its launchers take
    calls: Sequence[Call] = ()
    records: Sequence[Record[P]]
    forms: Sequence[Feature] = ()  # features that no one argument stands for

    def __init__(self) -> None:
        self.signature = f"void(const {self.params}&, LaunchContext&)"
        self.implementations = tuple(dict.fromkeys(each.implementation for each in self.records))
        listed = (feature for call in self.calls for feature in call.features)
        self.features = tuple({each.name: each for each in (*listed, *self.forms)}.values())
        super().__init__()

    @property
    def accepted_features(self) -> Sequence[Feature]:
        return [f for f in self.features if any(f.name in each.accepts for each in self.records)]

    def usual_limits(self) -> Sequence[KernelLimit[P]]:
        """Those of every record that does not say otherwise."""
        return ()

    @property
    def kernel_limits(self) -> Sequence[KernelLimit[P]]:
        own = (rule for each in self.records for rule in each.limits)
        return list(dict.fromkeys((*self.usual_limits(), *own)))

    def record(self, point: P, implementation: str, variant: str = "") -> Record[P] | None:
        own = self._records(self.fold(point), implementation)
        return next((each for each in own if each.variant == variant), None)

    def variants(self, point: P, implementation: str) -> Sequence[str]:
        names = dict.fromkeys(each.variant for each in self._records(point, implementation))
        return sorted(names, key=lambda name: not name)

    def limit(
        self, point: P, implementation: str, features: frozenset[str], variant: str = ""
    ) -> Rule | None:
        if rule := super().limit(point, implementation, features, variant):
            return rule
        record = self.record(point, implementation, variant)
        if record is None:
            return None
        usual = (rule for rule in self.usual_limits() if rule not in record.beyond)
        for rule in (*usual, *record.limits):
            if rule.applies(point, features):
                return rule
        refused = sorted(features.difference(record.accepts))
        reason = f"the {variant or implementation} kernel does not take {' or '.join(refused)}"
        return Rule("feature-not-accepted", reason) if refused else None

    def unit_name(self, kernel: Kernel[P]) -> str:
        """Sharing saves a device compiler's start. The host's has next to none to save."""
        return self.shared_unit_name(kernel) if kernel.backend.find else kernel.name

    def shared_unit_name(self, kernel: Kernel[P]) -> str:
        return super().unit_name(kernel)

    def types(self, point: P) -> Mapping[str, str]:
        """The dtypes that a unit's config names."""
        return {}

    def unit(self, kernel: Kernel[P]) -> Source:
        record, point = self._record_of(kernel), kernel.point
        tile = record.tile(point)
        constants = {**self.constants(point), **(asdict(tile) if tile else {})}
        if capabilities := CAPABILITIES.get(record.implementation.name):
            constants |= asdict(capabilities)
        constants |= record.constants(point)
        context = {
            "name": kernel.name,
            "params": self.params,
            "record": record,
            "types": {alias: DTYPES[name].cpp for alias, name in self.types(point).items()},
            "constants": {f"k{camel(name)}": int(value) for name, value in constants.items()},
            "products": list(dict.fromkeys(record.products(point))),
        }
        return Source(self.template, context)

    def constants(self, point: P) -> Mapping[str, int]:
        """Those of every unit's config, by their names in Python."""
        return {}

    def headers(self) -> Mapping[str, Source]:
        declared = {"dtypes": DTYPES, "dims": dims, "off_words": words.OFF}
        layouts = {"layouts": list(rows.ROW_LAYOUTS.values()), "index_keys": rows.INDEX_KEYS}
        headers = {
            "kernelcut_declared.h": Source("declared.h.j2", declared),
            "kernelcut_rows.h": Source("rows.h.j2", layouts),
        }
        for call in self.calls:
            headers[f"{call.name}_call.h"] = Source("call.h.j2", {"call": call})
        return headers

    def _records(self, point: P, implementation: str) -> list[Record[P]]:
        return [
            each
            for each in self.records
            if each.implementation.name == implementation and each.serves(point)
        ]

    def _record_of(self, kernel: Kernel[P]) -> Record[P]:
        own = self._records(kernel.point, kernel.implementation.name)
        return next(each for each in own if each.variant == kernel.variant)
