"""One writer: what a process does about a ledger that another process may be writing too.

Nothing is written at rest, so a ledger cannot show whether the writer that it names still runs. A process that
disagrees with that writer therefore challenges it, and takes over only if the challenge goes unanswered.
"""

from enum import Enum, auto

from reconciler.api.ledger import Ledger, Writer


class Turn(Enum):
    WRITE = auto()
    DEFEND = auto()  # It writes, which also answers another's challenge.
    CHALLENGE = auto()
    STOP = auto()


def turn(ledger: Ledger, me: Writer, *, held: Writer | None) -> Turn:
    """`held` is this process as it was when it last wrote. One that is reconfigured stays the writer."""
    named = ledger.writer
    if named is None or named.settings in (me.settings, held and held.settings):
        return Turn.DEFEND if ledger.challenger else Turn.WRITE
    # To answer a takeover with a challenge would start a fight, if neither can see the other's challenges.
    return Turn.CHALLENGE if held is None else Turn.STOP
