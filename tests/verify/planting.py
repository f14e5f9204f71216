"""Plants bugs in a copy of the C++ sources. Each sleeps until $PLANTED_BUG holds its number."""

import re
from collections import defaultdict
from dataclasses import dataclass

SWITCH = "PLANTED_BUG"
PRELUDE = f"""#include <stdlib.h>
#define PLANTED(number) (getenv("{SWITCH}") && atoi(getenv("{SWITCH}")) == (number))
"""


@dataclass(frozen=True)
class Bug:
    """``place`` is text that stands once in the file, in which spacing does not count.

    Where a part of it is marked «so», ``wrong`` is an expression that takes that part's place.
    Otherwise ``wrong`` is a statement that runs before it.
    """

    name: str
    kernel: str  # which must fail
    file: str  # under csrc/
    place: str
    wrong: str

    def insertions(self, source, number):
        """Offsets in the source, each with the text to put there."""
        tokens = re.findall(r"\w+|\S", self.place)
        pattern = r"\s*".join({"«": "(", "»": ")"}.get(each, re.escape(each)) for each in tokens)
        matches = list(re.finditer(pattern, source))
        assert len(matches) == 1, (
            f"the bug {self.name!r} is planted at {self.place!r}, which stands {len(matches)} "
            f"times in csrc/{self.file}: give it its new place in tests/verify/planted_bugs.py"
        )
        if "«" not in self.place:
            return [(matches[0].start(), f"if (PLANTED({number})) {{ {self.wrong}; }} ")]
        start, end = matches[0].span(1)
        return [(start, f"(PLANTED({number}) ? ({self.wrong}) : ("), (end, "))")]


def plant(bugs, csrc):
    by_file = defaultdict(list)
    for number, bug in enumerate(bugs):
        by_file[csrc / bug.file] += bug.insertions((csrc / bug.file).read_text(), number)
    for path, insertions in by_file.items():
        source = path.read_text()
        for offset, text in sorted(insertions, reverse=True):
            source = source[:offset] + text + source[offset:]
        path.write_text(PRELUDE + source)
