"""How records are written down. Both stores keep these bytes."""

import msgspec

from proxy.core.fleet import Fleet
from proxy.core.notices import Notices
from proxy.core.quota import Quota
from proxy.core.records import Record
from proxy.core.runs import JobLog

# A new field with a default keeps the format. Any other change needs a new number, and a migration.
FORMAT = 1

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Quota | Notices | Fleet | JobLog)


def encode(record: Record) -> bytes:
    return _encoder.encode(record)


def decode(data: bytes) -> Record:
    record: Record = _decoder.decode(data)
    return record
