"""Making a fragment agree with all that was read before it, or refusing it."""

import dataclasses

from offline_rl.core.errors import DataError
from offline_rl.data.decoding.fragments import Fragment
from offline_rl.data.read_state import Place, Reading
from offline_rl.data.schema import alignment


def aligned(fragment: Fragment, reading: Reading) -> Fragment:
    own, file = fragment.header, fragment.place.file
    if "as-is" in reading.options.assume:
        own = dataclasses.replace(own, joins_as_is=True)
    if own.rate and reading.options.every is not None:
        interval, is_in_seconds = reading.options.interval
        own = dataclasses.replace(own, rate=1 / interval if interval and is_in_seconds else None)
    if own.names.labels and reading.survey:
        reading.names, reading.survey = reading.survey(), None
    try:
        reading.names = alignment.including(reading.names, own)
        batch, header = alignment.align(fragment.batch, own, reading.names)
    except DataError as error:  # no damage, and so nothing to salvage
        raise DataError(f"{file}: {error}.") from None
    for check, facts in reading.agreement.conflicts(batch, own.rate, own.names, reading.names, file):
        reading.refuse(check, Place(file), **facts)
    return fragment if header is fragment.header else dataclasses.replace(fragment, batch=batch, header=header)
