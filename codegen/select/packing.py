"""A long selector as one short word, for the command that a miss prints."""

from __future__ import annotations

import base64
import re
import zlib
from contextlib import suppress

from ..errors import UserError

_PREFIX = "packed:"
_MOST_MIB = 1


def pack(selector: str) -> str:
    return _PREFIX + base64.urlsafe_b64encode(zlib.compress(selector.encode(), 9)).decode()


def unpack(selector: str) -> str:
    """With its first term spelled out, if that is packed."""
    packed = re.match(rf"{_PREFIX}([^;]*)", selector)
    if not packed:
        return selector
    stream = zlib.decompressobj()
    with suppress(ValueError, zlib.error):
        data = stream.decompress(base64.urlsafe_b64decode(packed[1]), _MOST_MIB << 20)
        if stream.eof:
            return data.decode() + selector[packed.end() :]
    raise UserError(
        f"select: its packed term is damaged, or holds over {_MOST_MIB} MiB: copy the whole of it "
        "from the message that gave it"
    )
