"""One object that a repository wants on a cluster, and the little that is remembered about it."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reconciler.api.annotations import BUNDLE_MARK, INTENT_MARK, RELEASE_NAME_MARK, REPO_LABEL
from reconciler.api.data import Json, Object, dig, digest, encode
from reconciler.api.kinds import NAMESPACE, Key
from reconciler.api.ledger import Identity
from reconciler.api.release import Manifest, Settings
from reconciler.converge import fields, pointers
from reconciler.converge.overriding import apply_overrides
from reconciler.interpret.health import Health

_VOLATILE = ("managedFields", "resourceVersion", "generation", "creationTimestamp", "uid")
OTHER_WRITER = "another reconciler that deploys this repository"

_LONGEST_PAUSE_SECONDS = 300.0
_REPAIRS_AGAINST_A_WRITER = 3
_FREE_REPAIRS = 20
_REMEMBERED_MANIFESTS = 3
_NO_VALUES: Mapping[str, Object] = {}


@dataclass(slots=True, kw_only=True)
class View:
    """What is kept of a live object in place of its body."""

    fingerprint: str
    lens: str  # The `Item.lens` it was seen through.
    rival: str
    still_owned: Object | None  # Our field set, kept only while the object has drifted.
    owns_replicas: bool
    headless: bool
    inherits: bool  # Others hold fields that should be ours.
    extended: bool  # Others own fields outside metadata and status.


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """Something that waits for an operator's approval."""

    action: str
    key: Key
    reason: str
    uid: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    message: str
    retry_at: float
    attempts: int
    hopeful: bool = False  # Worth waiting for in `sync`.
    outage: bool = False  # The same request may succeed later.
    refused: bool = False  # A write failed, so what it replaces must not be pruned yet.
    request: Request | None = None


class Item:
    __slots__ = (
        "absences",
        "assessed",
        "attended",
        "bundle",
        "checked_at",
        "confirmed",
        "created",
        "drift",
        "examined",
        "failure",
        "fresh",
        "health",
        "identity",
        "ignored_values",
        "intent",
        "introduced",
        "key",
        "lens",
        "manifest",
        "overrides_due",
        "overrides_sent",
        "reads_live",
        "release_name",
        "repaired_at",
        "repairs",
        "retains",
        "settings",
        "status",
        "view",
    )  # fmt: skip

    def __init__(self, key: Key, identity: Identity) -> None:
        self.key, self.identity = key, identity
        self.lens = ""
        self.view: View | None = None
        self.health = Health("Missing", "not applied yet")
        self.assessed: object = None  # The revision that CEL or a script was last asked about.
        self.status: Json = None  # As reflected by its interpreter.
        self.repairs, self.repaired_at = 0, 0.0
        self.examined: Health | None = None  # For a claim: the verdict that was last looked into.
        self.absences = 0  # For a Patch: how many times in a row its target was missing.
        self.attended = False  # An attempt is under way, which will take in what is seen meanwhile.
        self.created = False  # By this process, as opposed to found.
        # Git's values for the ignored fields of recent manifests, by the end of their intents.
        self.ignored_values: Mapping[str, Object] = _NO_VALUES
        self.introduced = False  # A commit that this process recorded brought it into the ledger.
        self.release_name = ""  # Its chart's, if Git does not give it. A mark then preserves it.

    def assign(
        self, bundle: str, manifest: Manifest, settings: Settings, *, retains: bool, fresh: bool
    ) -> None:
        self.bundle, self.manifest, self.settings, self.retains = bundle, manifest, settings, retains
        self.reads_live = bool(retains or manifest.ignored or manifest.policy.overrides)
        self.intent = intent_of(self.identity.label, bundle, manifest)
        if manifest.ignored:
            obj = manifest.parse()
            values = [pointers.value_at(obj, pointer) for pointer in manifest.ignored]
            suffix = digest(self.identity.label, values)[:8]
            self.intent += "." + suffix
            recent = list(self.ignored_values.items())[-_REMEMBERED_MANIFESTS:]
            self.ignored_values = dict([*recent, (suffix, dict(zip(manifest.ignored, values, strict=True)))])
        lens = self.intent
        if self.whole or manifest.ignored or settings.ignored_conditions:
            lens = digest(lens, self.whole, manifest.ignored, settings.ignored_conditions)
        if lens != self.lens:
            self.lens = lens
            self.fresh = fresh  # New from Git, so a write is known to be needed.
            self.confirmed: str | None = None  # The fingerprint that the server gave for this manifest.
            self.checked_at: float | None = None  # When it was last found right.
            self.failure: Failure | None = None
            self.drift = ""  # A difference that is reported rather than repaired.
            # Outcomes of the overrides: as last found right, and for the live object once that is judged.
            self.overrides_sent: str | None = None
            self.overrides_due: str | None = None

    def admits(self, bundle: str, manifest: Manifest) -> bool:
        """Whether a bundle's claim agrees with the one that holds the object."""
        alike = manifest.policy.shared and manifest.digest == self.manifest.digest
        return bundle == self.bundle or self.key.type == NAMESPACE or alike

    @property
    def rival(self) -> str:
        return self.view.rival if self.view and self.view.rival else "someone"

    @property
    def seen_fingerprint(self) -> str | None:
        return self.view.fingerprint if self.view else None

    @property
    def follows_overrides(self) -> bool:
        """Whether a change to the live object, even to its status, can change what is to be applied."""
        policy = self.manifest.policy
        return bool(policy.overrides) and not policy.disable_updates and not self.manifest.is_patch

    def overrides_outcome(self, live: Object | None) -> str | None:
        """May block."""
        return digest(self._overridden(live)) if self.follows_overrides else None

    def forget(self) -> None:
        """Makes the next step read the object."""
        self.view = self.checked_at = None

    @property
    def whole(self) -> bool:
        """Whether we may settle for fields that others own, and so must notice any change."""
        return self.reads_live or not self.settings.correct_drift

    @property
    def in_sync(self) -> bool:
        view = self.view
        return (
            view is not None
            and view.fingerprint == self.confirmed
            and self.overrides_due in (None, self.overrides_sent)
            and not (view.extended and self.manifest.policy.replace)
        )

    def fingerprint(self, live: Object) -> str:
        """Equal for two states of one object that need the same treatment."""
        uid, terminating = live["metadata"].get("uid"), "deletionTimestamp" in live["metadata"]
        shared = self.is_shared(live)
        if self.manifest.ignored:
            live = pointers.without(live, self.manifest.ignored)
        values = content(live) if self.whole else fields.owned_values(live, self.identity.manager)
        data = encode([self.lens, uid, terminating, shared, values])
        return hashlib.blake2b(data, digest_size=10).hexdigest()

    def mark(self, obj: Object, intent: str | None = None) -> None:
        metadata = obj["metadata"]
        metadata["labels"] = {**(metadata.get("labels") or {}), REPO_LABEL: self.identity.label}
        marks = {BUNDLE_MARK: self.bundle, INTENT_MARK: intent or self.intent}
        if self.release_name:
            marks[RELEASE_NAME_MARK] = self.release_name
        metadata["annotations"] = {**(metadata.get("annotations") or {}), **marks}

    def is_shared(self, live: Object | None) -> bool:
        """Many may declare a Namespace. The first keeps the marks, and each applies its own fields."""
        return self.key.type == NAMESPACE and _owner(live) not in (None, self.identity.label)

    def mark_or_share(self, obj: Object, live: Object | None) -> None:
        if self.is_shared(
            live
        ):  # A bare Namespace would leave no trace of us, and its owner would delete it.
            metadata = obj["metadata"]
            metadata["labels"] = {**(metadata.get("labels") or {}), self.identity.sharing_label: "true"}
        else:
            self.mark(obj)

    def body(self, live: Object | None) -> Object:
        """The manifest with its overrides, which may block, and the cluster's values for ignored fields."""
        obj = self._overridden(live)
        if live and self.manifest.ignored:
            pointers.carry_over(obj, live, self._ignored_and_unedited(live))
        if not self.key.namespace:
            obj["metadata"].pop("namespace", None)
        return obj

    def _overridden(self, live: Object | None) -> Object:
        obj = self.manifest.parse()
        if overrides := self.manifest.policy.overrides:
            apply_overrides(obj, overrides, live, self.identity.manager)
        return obj

    def git_changed_ignored_fields(self, live: Object) -> bool:
        return _ignored_digest(live) not in ("", self.intent.partition(".")[2])

    def _ignored_and_unedited(self, live: Object) -> Sequence[str]:
        """The ignored fields that keep the cluster's value: those that no commit has changed since our apply."""
        if not self.git_changed_ignored_fields(live):
            return self.manifest.ignored
        applied = self.ignored_values.get(_ignored_digest(live))
        if applied is None:
            return ()
        wanted = self.ignored_values[self.intent.partition(".")[2]]
        return [pointer for pointer, value in wanted.items() if applied.get(pointer, value) == value]

    def count_repair(self) -> None:
        now = time.monotonic()
        calm = now - self.repaired_at > 5 + 2 * self._pause()
        self.repairs, self.repaired_at = 1 if calm else self.repairs + 1, now

    def next_repair_at(self) -> float:
        """Repairs that are undone at once, again and again, are a fight that speed cannot win."""
        return self.repaired_at + self._pause()

    def _pause(self) -> float:
        if self.rival == OTHER_WRITER and self.repairs >= _REPAIRS_AGAINST_A_WRITER:
            return _LONGEST_PAUSE_SECONDS
        excess = self.repairs - _FREE_REPAIRS
        return 0.0 if excess < 0 else min(_LONGEST_PAUSE_SECONDS, 0.1 * 1.5 ** min(excess, 32))


def intent_of(label: str, bundle: str, manifest: Manifest) -> str:
    """The start of the mark that says which manifest a live object was written from."""
    return digest(label, bundle, manifest.digest)[:20]


def _ignored_digest(live: Object) -> str:
    """After its dot, an intent has a digest of Git's values for the ignored fields."""
    applied: str = dig(live, "metadata", "annotations", INTENT_MARK) or ""
    return applied.partition(".")[2]


def _owner(live: Object | None) -> Json:
    return dig(live, "metadata", "labels", REPO_LABEL)


def content(obj: Object) -> Object:
    """Without the status and the server's bookkeeping."""
    metadata = {key: value for key, value in obj["metadata"].items() if key not in _VOLATILE}
    return {key: value for key, value in obj.items() if key != "status"} | {"metadata": metadata}
