"""What to do with one object of a release. `sync`, `diff` and `plan` all ask this function."""

from enum import Enum, auto

from reconciler.api.data import Object
from reconciler.api.release import Manifest


class Presence(Enum):
    ABSENT = auto()
    PRESENT = auto()
    TERMINATING = auto()

    @classmethod
    def of(cls, live: Object | None) -> "Presence":
        if live is None:
            return cls.ABSENT
        return cls.TERMINATING if "deletionTimestamp" in live["metadata"] else cls.PRESENT


class Action(Enum):
    IGNORE = auto()  # The manifest asks not to be reconciled.
    PATCH = auto()  # The manifest is a Patch on someone else's object.
    CREATE = auto()
    UPDATE = auto()
    LEAVE = auto()  # The object exists, and is accepted as it is.
    FINISHED = auto()  # The object has done its work and been cleaned up. It is not created again.
    AWAIT_DELETION = auto()  # The object is created again once it has gone.
    REPORT_MISSING = auto()
    REPORT_DRIFT = auto()  # The object is compared, and a difference is reported rather than repaired.


def decide(
    manifest: Manifest, presence: Presence, *, has_run: bool = False, only_reports: bool = False
) -> Action:
    """Returns what to do with a manifest's object.

    `has_run` says that the object has existed before. `only_reports` says that drift is not repaired.
    """
    if manifest.policy.disable_reconciliation:
        return Action.IGNORE
    if manifest.is_patch:
        return Action.PATCH
    finished = manifest.may_vanish and has_run
    if presence is Presence.ABSENT:
        if finished:
            return Action.FINISHED
        return Action.REPORT_MISSING if only_reports else Action.CREATE
    if manifest.policy.disable_updates:
        return Action.LEAVE
    if presence is Presence.TERMINATING:
        return Action.LEAVE if finished else Action.AWAIT_DELETION
    return Action.REPORT_DRIFT if only_reports else Action.UPDATE
