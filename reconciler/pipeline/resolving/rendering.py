"""One bundle's release for one cluster: taken from the ledger if its input is unchanged, or else rendered."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from reconciler.kube.discovery import Catalog
from reconciler.model.data import Object, digest
from reconciler.model.errors import ReconcilerError, TransientError
from reconciler.model.kinds import SECRET, Key
from reconciler.model.ledger import Entry
from reconciler.model.release import Release, Settings
from reconciler.pipeline.resolving import answers
from reconciler.pipeline.resolving.answers import AnsweringView, Answers
from reconciler.pipeline.resolving.cluster_view import GuardedView
from reconciler.pipeline.resolving.generated import keep_generated, with_objects_of
from reconciler.pipeline.resolving.releases import Releases
from reconciler.pipeline.resolving.tailoring import Tailor
from reconciler.pipeline.revision import Revision, Variant
from reconciler.plan.succession import EARLY, FAILED, RENDER_AGAIN, is_rolled_back
from reconciler.render.job import IS_UPGRADE, Context
from reconciler.render.release import finish
from reconciler.render.renderer import Recipe

_CLUSTER_CHANGED = "the chart no longer renders it, because the cluster answers it differently"
_CLUSTER_MAY_HAVE_CHANGED = "the chart may have stopped rendering it only because the cluster has changed"
_NOT_EDITED = "it is no longer rendered, although the bundle's files and values are the same"


class Result(NamedTuple):
    release: Release
    input: str
    capabilities: str
    answers: Answers


@dataclass(frozen=True, slots=True, kw_only=True)
class Rendering:
    """Everything that a release is made from. `old` is the entry that the cluster has for the bundle."""

    releases: Releases
    revision: Revision
    variant: Variant
    recipe: Recipe
    settings: Settings
    added: list[Object] = field(repr=False)  # The objects that options declare.
    release_name: str
    values: Object = field(repr=False)
    tailor: Tailor
    old: Entry | None
    view: GuardedView | None  # None offline, and without a chart.
    catalog: Catalog | None
    per_cluster: bool  # The chart is random, reads the clock or calls `lookup`.
    confined: bool  # The release is for one namespace of many, and not worth keeping on disk.
    shares_output: bool  # Other clusters will put the same objects in namespaces of their own.

    @property
    def helm_release_name(self) -> str:
        return self.release_name if self.recipe.uses_helm else ""

    def shared_input(self) -> str:
        """A digest of what the release is made from, before it is fitted to the cluster."""
        settings = self.settings.model_dump(exclude_defaults=True)
        return digest(self.recipe.digest, settings, self.added, self.helm_release_name, self.values)

    def content(self) -> str:
        """A digest of what someone must edit for an object to go, or for a generated value to change."""
        namespace = self.settings.namespace, self.settings.namespace_forced
        return digest(self.recipe.files, self.values, self.helm_release_name, namespace)

    async def result(self, shared: str, *, unchanged: bool, upgrade: bool) -> Result:
        """`unchanged` says that the old entry was made from this same input."""
        old = self.old
        last = (old.release or old.previous) if old else None
        if old and last and unchanged and self._may_reuse(old):
            return await self._reused(old, last, shared, upgrade=upgrade)
        given = answers.last_known(old.origin.answers, self._failing_groups) if old else {}
        render = partial(self._render_for_cluster, shared, given, upgrade=upgrade)
        result = await render()
        if not self.per_cluster:
            return result
        if old is None or old.noted(EARLY):
            last = None  # Nothing that the ledger knows of has been applied.
        edited = self._edited()
        if old and last and edited is False and not old.origin.tailored and result.input == shared:
            release = await asyncio.to_thread(with_objects_of, last, result.release)
            return result._replace(release=release, answers=old.origin.answers)

        async def render_again() -> Release:
            return (await render()).release

        release = await keep_generated(result.release, render_again, last, self.view, edited=bool(edited))
        return result._replace(release=release)

    async def unedited(self, result: Result, shared: str) -> dict[Key, str]:
        """Of the objects that the old release has and the new one lacks, those that no edit removed."""
        old = self.old
        if old is None or old.release is None or old.release is result.release:
            return {}
        from_files = {manifest.key for manifest in old.release.from_files if not manifest.is_patch}
        vanished = from_files - result.release.declared()
        if not vanished:
            return {}
        retargeted = old.origin.tailored or result.input != shared
        if old.origin.input == result.input or (self._edited() is False and not retargeted):
            return dict.fromkeys(vanished, _NOT_EDITED)
        unread = await self.releases.leftovers.of_bundle(self.revision, self.variant, old.origin, vanished)
        return await self._dropped_by_answers(vanished - unread.keys(), result, shared) | unread

    async def _dropped_by_answers(self, vanished: set[Key], result: Result, shared: str) -> dict[Key, str]:
        assert self.old
        earlier = answers.changed(self.old.origin.answers, result.answers)
        # As under helm, what a chart renders only at its installation goes with the first upgrade.
        # A Secret is the exception, since it may hold a generated value.
        others = {key for key in vanished if key.type != SECRET}
        if earlier.keys() == {IS_UPGRADE}:
            vanished = vanished - others
        if not (earlier and vanished):
            return {}
        rendered = await self._rendered_with(earlier, result, shared)
        if rendered is None:
            return dict.fromkeys(vanished, _CLUSTER_MAY_HAVE_CHANGED)
        dropped = vanished & rendered
        if IS_UPGRADE in earlier and dropped & others:
            at_install = await self._rendered_with({IS_UPGRADE: earlier[IS_UPGRADE]}, result, shared)
            dropped -= others & (at_install or set())
        return dict.fromkeys(dropped, _CLUSTER_CHANGED)

    async def _rendered_with(self, earlier: Answers, result: Result, shared: str) -> set[Key] | None:
        """The objects that the edited chart would have if the cluster were as it was. None if that is unknown."""
        if not answers.can_be_given_again(earlier):
            return None
        upgrade = {**result.answers, **earlier}.get(IS_UPGRADE) != answers.ABSENT
        try:
            return (await self._render_for_cluster(shared, earlier, upgrade=upgrade)).release.declared()
        except TransientError:
            raise
        except ReconcilerError:
            return None

    def _edited(self) -> bool | None:
        """Whether the files or values differ from those of the old release. None if the ledger cannot say."""
        old = self.old
        if old is None or not old.origin.content or is_rolled_back(old):
            return None
        return old.origin.content != self.content()

    @property
    def _questions(self) -> frozenset[str]:
        return self.recipe.chart.questions if self.recipe.chart else frozenset()

    @property
    def _failing_groups(self) -> set[str]:
        return self.catalog.failing_groups if self.catalog else set()

    def _capabilities(self, given: Answers) -> str:
        """Empty for a chart that is rendered for each cluster: a new CRD must not make it render again."""
        if self.view is None or self.catalog is None or self.per_cluster:
            return ""
        return digest(self.view.version, self.catalog.digest, *([given] if given else []))

    def _may_reuse(self, old: Entry) -> bool:
        if old.noted(RENDER_AGAIN) and self.per_cluster:
            return False
        if FAILED in old.notes or old.origin.capabilities == self._capabilities({}):
            return True
        return answers.unanswerable(self._questions, self._failing_groups)

    async def _reused(self, old: Entry, last: Release, shared: str, *, upgrade: bool) -> Result:
        origin = old.origin
        if FAILED in old.notes:
            return Result(last, origin.input, origin.capabilities, origin.answers)
        result = Result(await self.tailor.again(last), origin.input, origin.capabilities, origin.answers)
        if self.per_cluster or origin.capabilities != self._capabilities({}):
            return result
        if origin.input == shared:
            self.releases.note_use(self._cache_key(shared, {}, upgrade=upgrade), result.release)
        if self.view and not origin.answers:  # The ledger has format 1, and the cluster is as it was then.
            asked = AnsweringView(self.view, {}).answers(self._questions, upgrade=upgrade)
            return result._replace(answers=asked)
        return result

    def _cache_key(self, shared: str, given: Answers, *, upgrade: bool) -> object:
        return shared, self._capabilities(given), upgrade and self.recipe.uses_helm

    async def _render_for_cluster(self, shared: str, given: Answers, *, upgrade: bool) -> Result:
        view = AnsweringView(self.view, given) if self.view else None
        context = Context(
            release_name=self.release_name,
            namespace=self.settings.namespace,
            values=self.values,
            upgrade=upgrade,
            cluster=view,
        )
        if self.per_cluster:
            rendered = await self._render(context)
        else:
            stored = not self.confined and (self.recipe.uses_helm or self.recipe.kustomization is not None)
            key = self._cache_key(shared, given, upgrade=upgrade)
            rendered = await self.releases.get(key, partial(self._render, context), stored=stored)
        release, input = await self.tailor.first(rendered, shared)
        self.variant.untailored = None if input == shared else rendered
        asked = view.answers(self._questions, upgrade=upgrade) if view else {}
        return Result(release, input, self._capabilities(given), asked)

    async def _render(self, context: Context) -> Release:
        tree = self.revision.snapshot.tree
        rendered = await self.releases.rendered(tree, self.recipe, context, shared=self.shares_output)
        work = partial(finish, rendered, self.added, self.settings, self.variant.bundle.options_path)
        release, warnings = work() if rendered.small else await asyncio.to_thread(work)
        for warning in warnings:
            self.releases.warn(warning)
        return release
