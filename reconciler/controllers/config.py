"""ConfigController: from the configuration's files to the Config that is in force."""

import logging
from collections.abc import Callable, Mapping, Set
from functools import partial

from reconciler.api.config import GitRepo, SecretData
from reconciler.api.errors import ReconcilerError
from reconciler.config.current import Config, derive_config
from reconciler.config.inputs import ConfigLoader
from reconciler.runtime.tasks import Activity
from reconciler.runtime.workqueue import Controller
from reconciler.sources.source import Source
from reconciler.state.stores import Repository, Stores

log = logging.getLogger(__name__)


class ConfigController(Controller):
    """Writes `Stores.config`, and keeps a Repository for each of its GitRepos.

    `reload_requested` wakes it. An edit takes effect as a whole or not at all: everything is worked out first,
    and then swapped in without a pause.
    """

    def __init__(self, stores: Stores, tokens: Callable[[], Set[bytes]]) -> None:
        """`tokens` rereads and returns the daemon's credentials that no document holds."""
        super().__init__(Activity())  # A reload that finds nothing new is not work that anyone waits for.
        self._stores = stores
        self._tokens = tokens
        self._loader = ConfigLoader(
            stores.inputs, stores.decisions, offline=not stores.role.contacts_clusters
        )
        self._queue = self.new_queue("config controller", self._reconcile)
        self.watch(stores.reload_requested, partial(self._queue.add, None))

    def watch_files(self) -> None:
        self.tasks.start(self._loader.watch(self._stores.reload_requested.emit), "watch the configuration")

    async def aclose(self) -> None:
        await super().aclose()
        await self._loader.close()
        self._stores.config.interpreters.close()

    async def load(self) -> bool:
        """Returns whether anything has changed. If it raises, everything stays as it was."""
        stores = self._stores
        before = stores.config
        tokens = self._tokens()
        documents = await self._loader.load()
        if documents == before.documents and tokens <= before.credentials and not before.stale:
            self._loader.keep_for_restart()  # A new commit may hold the same documents.
            return False
        config = await derive_config(
            documents,
            before,
            stores.role,
            self._loader.addresses,
            cluster_names=stores.inputs.clusters,
            tokens=tokens,
            open_source=self._open_source,
        )
        if outage := self._loader.outage:
            config = config.as_stale()
            self._report(outage)
        self._loader.accepted(documents)
        # The record of the declared Clusters is durable before any of them is written to.
        await stores.save()
        _warn(before, config)
        stores.config = config
        stores.repos = {
            label: stores.repos.get(label) or Repository(repo) for label, repo in config.repos.items()
        }
        for label, repo in stores.repos.items():
            repo.config = config.repos[label]
        stores.config_changed.emit(before)
        if config.interpreters is not before.interpreters:
            before.interpreters.close()
        return True

    async def _reconcile(self, _: None) -> None:
        try:
            if await self.load():
                log.info("the configuration is reloaded")
            self._stores.config_error = ""
        except ReconcilerError as error:
            self._report(error)

    def _report(self, error: ReconcilerError) -> None:
        if str(error) != self._stores.config_error:
            log.error("the last good configuration stays in force: %s", error)
        self._stores.config_error = str(error)

    def _open_source(self, label: str, repo: GitRepo) -> Source:
        def secrets() -> Mapping[str, SecretData]:
            current = self._stores.config.repos.get(label)
            return current.access.secrets if current else {}

        state_dir = self._stores.inputs.state_dir
        return self._stores.inputs.opener(repo, secrets, state_dir / "git", [state_dir])


def _warn(before: Config, config: Config) -> None:
    for warning in config.documents.warnings:
        if warning not in before.documents.warnings:
            log.warning("%s", warning)
    for repo in config.repos.values():
        if warning := repo.warning:
            log.warning("%s", warning)
