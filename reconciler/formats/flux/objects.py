"""Flux's own objects as a build gives them, and the chain of bundles that has declared each."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple, TypeVar

from pydantic import create_model

from reconciler.api.data import Object, digest
from reconciler.api.errors import InputError, InputErrors, ReconcilerError
from reconciler.api.kinds import Key, group_of
from reconciler.api.schema import Spec, parse
from reconciler.api.secrecy import words_in
from reconciler.api.yaml_reader import Document, Path
from reconciler.formats.flux.specs import TUNING

S = TypeVar("S", bound=Spec)

KUSTOMIZATION = "Kustomization"
HELM_RELEASE = "HelmRelease"
FLUX_NAMESPACE = "flux-system"
UNDECRYPTED = ""  # In `Resource.unknown`, this stands for every value that had no key to decrypt it.

_GROUPS = {KUSTOMIZATION: "kustomize.toolkit.fluxcd.io", HELM_RELEASE: "helm.toolkit.fluxcd.io"}
_TUNING_FIELD = re.compile(rf"(\w+) has no effect; {TUNING}$")


class Name(NamedTuple):
    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"

    @property
    def key(self) -> Key:
        return Key("", *self)


def is_flux_object(obj: Object) -> bool:
    group = group_of(obj["apiVersion"])
    return (
        group.endswith((".toolkit.fluxcd.io", ".extensions.fluxcd.io")) or group == "fluxcd.controlplane.io"
    )


def check_type(obj: Object, written: Document) -> None:
    """Raises if an object is a mistyped Kustomization or HelmRelease, whose bundle would otherwise be deleted."""
    group = group_of(obj["apiVersion"])
    for kind, proper_group in _GROUPS.items():
        if group == proper_group and obj["kind"] != kind:
            raise written.error("kind", f"{group} has no kind {obj['kind']}", remedy=f"write {kind}")
        is_similar = not group or "flux" in group or group.startswith(("kustomize.", "helm."))
        if group != proper_group and obj["kind"].lower() == kind.lower() and is_similar:
            problem = f"{obj['apiVersion']} is not the API of Flux's {kind}"
            raise written.error("apiVersion", problem, remedy=f"write a version of {proper_group}")


@dataclass(frozen=True, kw_only=True, eq=False)
class Resource:
    """One object of a build that another may refer to. It is the same instance for as long as that build is."""

    name: Name
    value: Object = field(repr=False)
    # This is the object as built from decoys of all secret inputs, or None if that failed.
    decoy: Object | None = field(repr=False)
    written: Document  # Where the repository has it, before any patch or substitution.
    # Offline, these say what could not be read and has left something in its place in this object.
    unknown: Mapping[str, str]  # By the text that stands in.
    tuning: set[str] = field(default_factory=set)  # Parsing fills in the fields that have no effect.
    _specs: dict[bool, Spec | ReconcilerError] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        return digest(
            self.value, self.decoy, self.written.path, self.written.line, sorted(self.unknown.items())
        )

    def spec(self, model: type[S]) -> S:
        """Returns the object's spec. Raises InputErrors, which give the lines of the file that has the object."""
        result = self._parsed(model, is_decoy=False)
        if isinstance(result, ReconcilerError):
            raise result.with_traceback(None)
        return result

    def decoy_spec(self, model: type[S]) -> S | None:
        """Returns the spec with decoys in place of secrets. It is the spec itself if no secret has gone into it."""
        if self.decoy == self.value:
            return self.spec(model)
        result = self._parsed(model, is_decoy=True) if self.decoy else None
        return None if isinstance(result, ReconcilerError) else result

    def error(self, at: Path, problem: str, *, remedy: str) -> InputError:
        """Returns an error about the field at a path below `spec`."""
        return self.written.error(("spec", *at), f"{self.name}: {problem}", remedy=remedy)

    def _parsed(self, model: type[S], *, is_decoy: bool) -> S | ReconcilerError:
        if is_decoy not in self._specs:
            value = {"spec": (self.decoy if is_decoy and self.decoy else self.value).get("spec") or {}}
            self._specs[is_decoy] = self._parse(_holder(model), value)
        result = self._specs[is_decoy]
        assert isinstance(result, model | ReconcilerError)
        return result

    def _parse(self, holder: type[Spec], value: Object) -> Spec | ReconcilerError:
        warnings: list[str] = []
        try:
            # The text stays out, since a number would be read as the file spells it, and not as patched.
            parsed = parse(holder, Document(value, self.written.path, self.written.line), warnings)
        except InputErrors as unlocated:
            return self._located(holder, value) or unlocated
        self.tuning.update(found[1] for found in map(_TUNING_FIELD.search, warnings) if found)
        spec: Spec = vars(parsed)["spec"]
        return spec

    def _located(self, holder: type[Spec], value: Object) -> InputErrors | None:
        try:
            parse(holder, replace(self.written, value=value), [])
        except InputErrors as found:
            errors = [each for each in found.errors if isinstance(each, InputError)]
            return InputErrors([self._named(each) for each in errors])
        return None

    def _named(self, error: InputError) -> InputError:
        problem = error.problem.replace("would have no effect here", "is not supported")
        return InputError(error.path, error.line, f"{self.name}: {problem}", remedy=error.remedy)


def secret_words(objects: Iterable[Resource]) -> frozenset[str]:
    """Returns the words that a secret has brought into the spec of one of the objects."""
    secret: set[str] = set()
    for found in objects:
        if found.decoy != found.value:
            public = words_in([found.decoy, found.written.value, list(found.name)])
            secret |= words_in(found.value.get("spec")) - public
    return frozenset(secret)


@cache
def _holder(model: type[Spec]) -> type[Spec]:
    """Returns the model of an object with such a spec, so that messages give whole paths."""
    return create_model("Object", __base__=Spec, spec=(model, ...))


@dataclass(frozen=True, slots=True, kw_only=True)
class Ancestry:
    """What a bundle passes on to the objects that it renders."""

    names: tuple[Name, ...] = ()  # The objects of the bundle and of those above it, outermost first.
    accounts: tuple[str, ...] = ()  # As in `Declaration`. With none, the rights are the daemon's own.
    is_own: bool = True  # All of them come from this repository, and so may use the keys that it is given.
    suspended: bool = False
    prunes: bool = True  # The bundle deletes an object that is removed from it.
    unread: tuple[str, ...] = ()  # As in `Declaration`.

    @property
    def account(self) -> str:
        """The account that the bundle acts as, as `namespace/name`."""
        return self.accounts[-1] if self.accounts else ""

    def acting_as(self, account: str) -> "Ancestry":
        return self if account == self.account else replace(self, accounts=(*self.accounts, account))

    def may_declare_in(self, namespace: str) -> bool:
        return not self.account or self.account.partition("/")[0] == namespace


class Declared(NamedTuple):
    """An object, with the bundle that renders it."""

    found: Resource
    by: Ancestry
