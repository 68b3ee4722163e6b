"""Keeps a chart's generated values through a new render. `plan.generated` has the comparisons."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from enum import Enum, auto
from http import HTTPStatus

import orjson

from reconciler.api.data import Object
from reconciler.api.errors import TransientError
from reconciler.api.kinds import NAMESPACE, Key
from reconciler.api.release import Manifest, Release, make_release
from reconciler.pipeline.resolving.cluster_view import GuardedView
from reconciler.plan.generated import differ_only_in_generated, present_names, with_names, with_present_values
from reconciler.runtime.tasks import together


class Edit(Enum):
    """What is known to have happened to a chart's files and values."""

    NONE = auto()
    COMPARABLE = auto()  # A comparison of renders shows whether the edit has changed the output.
    OPAQUE = auto()  # The chart makes certificates, hashes or ciphertext, in which an edit cannot be seen.


def with_objects_of(last: Release, release: Release) -> Release:
    """The objects that `last` has from its files, under the options of `release`."""
    # Options may add labels to a Namespace that the files declare, and so the new one is taken.
    namespaces = {m.key: m for m in release.from_files if m.key.type == NAMESPACE}
    from_files = [namespaces.get(manifest.key, manifest) for manifest in last.from_files]
    sensitive = release.settings.sensitive or last.settings.sensitive
    settings = release.settings.model_copy(update={"sensitive": sensitive})
    return make_release(_parsed([*from_files, *last.hooks, *_from_options(release)]), settings)


async def keep_generated(
    release: Release,
    render_again: Callable[[], Awaitable[Release]],
    last: Release | None,
    live: Callable[[list[Manifest]], Awaitable[dict[Key, Object]]],
    marked: Collection[Key],
    *,
    edit: Edit,
) -> Release:
    """`release`, with the generated values that the cluster has from `last` or from anyone else.

    The values of `last` give way to new ones, as under `helm upgrade`, only if the chart's files or values
    are known to be edited and the edit may show in the output. Without `last`, the `marked` objects are the
    bundle's.
    """
    recorded = {manifest.key: manifest for manifest in _rendered(last)} if last else {}
    present = await live([manifest for manifest in _rendered(release) if manifest.key not in recorded])
    if not (present or last or marked):
        return release
    second = await render_again()
    if second is release:
        return release
    keys = [[manifest.key for manifest in _rendered(each)] for each in (release, second)]
    if edit is Edit.NONE and (names := present_names(keys[0], keys[1], {*recorded, *marked})):
        release, second = [await asyncio.to_thread(_renamed, each, names) for each in (release, second)]
        present |= await live([m for m in _rendered(release) if m.key not in present and m.key in marked])

    def merged() -> Release:
        renders = _parsed(_rendered(release)), _parsed(_rendered(second))
        if last and edit is not Edit.OPAQUE and differ_only_in_generated(*renders, _parsed(_rendered(last))):
            return with_objects_of(last, release)
        if edit is Edit.NONE:
            present.update({key: manifest.parse() for key, manifest in recorded.items()})
        added = _parsed(_from_options(release))
        return make_release([*with_present_values(*renders, present), *added], release.settings)

    return await asyncio.to_thread(merged)


def _renamed(release: Release, names: Mapping[str, str]) -> Release:
    added = _parsed(_from_options(release))
    return make_release([*with_names(_parsed(_rendered(release)), names), *added], release.settings)


def _rendered(release: Release) -> list[Manifest]:
    return [*release.from_files, *release.hooks]


def _from_options(release: Release) -> tuple[Manifest, ...]:
    return release.manifests[len(release.from_files) :]


def _parsed(manifests: Iterable[Manifest]) -> list[Object]:
    return [manifest.parse() for manifest in manifests]


async def live_objects(view: GuardedView | None, repo: str, manifests: list[Manifest]) -> dict[Key, Object]:
    """A chart learns nothing by this that `lookup` would not tell it, or that `repo` did not write itself."""
    if view is None:
        return {}

    async def read(manifest: Manifest) -> Object | None:
        path = view.path_of(manifest.api_version, manifest.key)
        if path is None or manifest.is_patch:
            return None
        answer = await view.get(path, author=repo)
        if answer.status in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
            return None
        if answer.status != HTTPStatus.OK:
            raise TransientError(
                f"{manifest.key} may hold generated values, but reading it gave HTTP {answer.status}"
            )
        live: Object = orjson.loads(answer.body)
        return live

    found = await together(map(read, manifests))
    return {manifest.key: live for manifest, live in zip(manifests, found, strict=True) if live}
