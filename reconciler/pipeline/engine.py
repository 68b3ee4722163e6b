"""Keeps repositories and clusters as the configuration says, and connects the two."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial

from reconciler.api.config import Cluster, Configuration, Ref, Schedule
from reconciler.api.decisions import Subject
from reconciler.api.errors import InputError, InputErrors, ReconcilerError, UsageError
from reconciler.converge.site import Site, SiteOptions
from reconciler.interpret.interpreters import Interpreters
from reconciler.kube.kubeconfig import Address
from reconciler.kube.watch import IDLE_SECONDS
from reconciler.pipeline.activity import Activity
from reconciler.pipeline.configuration.addresses import twins
from reconciler.pipeline.configuration.credentials import credential_values, own_secrets
from reconciler.pipeline.configuration.inputs import Configurer, Inputs
from reconciler.pipeline.decisions import BINDING, Decisions, FileShelf, ref_of
from reconciler.pipeline.delivery import Delivery
from reconciler.pipeline.history import History
from reconciler.pipeline.member import Member
from reconciler.pipeline.modes import Mode
from reconciler.pipeline.placing.outlook import Outlook
from reconciler.pipeline.placing.placer import Placer
from reconciler.pipeline.repository import PLACEMENT, Repository, identify
from reconciler.pipeline.resolving.releases import Releases
from reconciler.pipeline.resolving.resolver import Resolver
from reconciler.pipeline.role import Role
from reconciler.pipeline.rollout.rollouts import KNOWN, Rollouts
from reconciler.plan import tenancy
from reconciler.plan.placement.deployers import Inventory, inventory
from reconciler.plan.targets import Workspace, repo_targets
from reconciler.render.job import Access
from reconciler.runtime.files import private_folder
from reconciler.runtime.tasks import Tasks
from reconciler.runtime.worker import Worker

log = logging.getLogger(__name__)

_REQUESTS_PER_CLUSTER = 32
_REQUESTS_IN_ALL = 256  # Shared out in advance, so that a hanging cluster can hold only its own.
_FLEET = (
    "clusters",
    "groups",
    "mappings",
    "namespaces",
)  # The parts of a configuration that workspaces read.


class Engine:
    def __init__(self, inputs: Inputs, mode: Mode, watch_idle_seconds: float = IDLE_SECONDS) -> None:
        self.inputs, self.mode, self._watch_idle_seconds = inputs, mode, watch_idle_seconds
        self.config = Configuration()
        self.activity, self.tasks = Activity(), Tasks()
        self.releases = Releases(inputs.state_dir)
        self.interpreters = Interpreters()
        self.repositories: dict[str, Repository] = {}  # By their identity's label.
        self.members: dict[Ref, Member] = {}
        self.extra_credentials: set[bytes] = set()
        self.decisions = Decisions(FileShelf(inputs.state_dir / "decisions.json"))
        self.configurer = Configurer(inputs, self.decisions, offline=mode == "offline")
        self.history = History(inputs.state_dir / "history.json")
        self.rollouts = Rollouts(
            self.decisions,
            self.history,
            self.tasks,
            self.activity,
            repositories=lambda: self.repositories,
            granted=self.deliver_again,
        )
        self.deployers: Inventory = {}
        self.outlook = Outlook(self.members, self.rollouts.offline)
        self.placers: dict[Repository, Placer] = {}
        self.decisions.listeners.append(self._decided)
        self.role = Role()
        self.listeners: list[Callable[[], None]] = []  # Told of each new configuration and revision.
        self._addresses: dict[Ref, Address] = {}
        self._refusals: dict[Ref, ReconcilerError] = {}
        self._seating = asyncio.Lock()
        self._untried: set[Ref] = set()
        self._follows = True
        self._workspaces: dict[str, Workspace] = {}
        self._pollers: dict[Repository, tuple[Worker, Tasks]] = {}
        self._secrets: tuple[frozenset[Ref], frozenset[bytes]] = frozenset(), frozenset()

    @property
    def leading(self) -> bool:
        return self.role.leads()

    async def reload(self) -> bool:
        """Whether anything changed. On an error, everything stays as it was."""
        config = await self.configurer.load()
        if config == self.config:
            return False
        chosen = self._chosen(config)
        reached = () if self.mode == "offline" else filter(self.role.reaches, config.clusters.values())
        addresses = {cluster.ref: self.configurer.addresses.of(cluster, config) for cluster in reached}
        refusals = await asyncio.to_thread(twins, addresses, config)
        same_fleet = all(getattr(config, part) == getattr(self.config, part) for part in _FLEET)
        workspaces = self._workspaces if same_fleet else {}
        try:
            deployers = inventory(config)
            repositories = self._repositories_in(config, workspaces)
            interpreters = await self._interpreters_in(config)
        except (InputError, InputErrors) as error:
            raise UsageError(str(error)) from None

        # Nothing has changed so far, and nothing below may refuse the configuration.
        before, self.config = self.config, config
        self.deployers = deployers
        self._workspaces = workspaces
        self._use_interpreters(interpreters)
        self.configurer.accepted(config)
        self._secrets = (
            frozenset(own_secrets(config)),
            frozenset(credential_values(config) | self.extra_credentials),
        )
        for warning in (warning for warning in config.warnings if warning not in before.warnings):
            log.warning("%s", warning)
        self._addresses, self._refusals = addresses, refusals
        await self._use_repositories(repositories)
        self.rollouts.excluded = frozenset(
            ref for ref, c in config.clusters.items() if ref not in chosen or not self.role.hears_of(c)
        )
        await self.save()  # The record of the declared Clusters is durable before any of them is written to.
        await self.seat(reconfigured=True)
        for listener in self.listeners:
            listener()
        return True

    async def seat(self, *, reconfigured: bool = False) -> None:
        """Keeps a member for each cluster that this process serves."""
        async with self._seating:
            served = {
                c.ref: c for c in self.chosen_clusters() if c.ref in self._addresses and self.role.serves(c)
            }
            places = {ref: (self._addresses[ref], cluster.spec.namespace) for ref, cluster in served.items()}
            gone = [
                r for r, m in self.members.items() if places.get(r) != (m.address, m.cluster.spec.namespace)
            ]
            self._untried &= served.keys()
            await asyncio.shield(asyncio.gather(*(self.members.pop(ref).site.close() for ref in gone)))
            options = SiteOptions(
                state_dir=self.inputs.state_dir,
                concurrency=max(2, min(_REQUESTS_PER_CLUSTER, _REQUESTS_IN_ALL // max(1, len(served)))),
                activity=self.activity,
                watch_idle_seconds=self._watch_idle_seconds,
                fence=self.role.fence,
            )
            for ref, cluster in served.items():
                if reconfigured or ref not in self.members:
                    self._configure_member(cluster, places[ref][0], options)

    def _configure_member(self, cluster: Cluster, address: Address, options: SiteOptions) -> None:
        ref, resolver = cluster.ref, self.resolver(cluster)
        if ref not in self.members:
            site = Site(cluster.name, address, cluster.spec.namespace, self.interpreters, options)
            self.members[ref] = Member(site, address, resolver, self)
        member = self.members[ref]
        member.refusal = None if member.deliveries else self._refusals.get(ref)
        if member.schedules != (schedules := self._schedules(cluster)):
            member.schedules = schedules
            self.deliver_again("", ref)
        self._untried.add(ref)
        member.configure(resolver, self.repositories_for(cluster))

    def without_repositories(self) -> None:
        """Reaches the clusters, and deploys nothing."""
        self._follows = False

    def chosen_clusters(self) -> list[Cluster]:
        return list(self._chosen(self.config).values())

    def repositories_for(self, cluster: Cluster) -> dict[str, Repository]:
        return {
            label: repo for label, repo in self.repositories.items() if cluster.ref in repo.workspace.clusters
        }

    def resolver(self, cluster: Cluster) -> Resolver:
        own, values = self._secrets
        return Resolver(
            releases=self.releases,
            config=self.config,
            own_secrets=own,
            credentials=values,
            cluster=cluster,
            interpreters=self.interpreters,
            offers=self.deployers.get(cluster.ref, ()),
            writes=self.mode in ("sync", "run"),
        )

    def deliveries(self) -> Iterator[Delivery]:
        return (delivery for member in self.members.values() for delivery in member.deliveries.values())

    def poll(self, repository: Repository) -> None:
        if repository in self._pollers:
            self._pollers[repository][0].wake()

    def member_tried(self, member: Member) -> None:
        if member.cluster.ref in self._untried:
            self._untried.remove(member.cluster.ref)
            self._note_all_tried()

    async def save(self) -> None:
        """Failures wait for the next call: ledgers hold what must not be lost."""
        if self.mode in ("sync", "run"):
            self.history.save()
            with contextlib.suppress(ReconcilerError):
                if self.decisions.unsaved:
                    await self.decisions.save()

    def _note_all_tried(self) -> None:
        for label, repository in () if self._untried else self.repositories.items():
            if repository.revision:
                self.rollouts.all_tried(label, repository.revision.snapshot.commit)

    def _decided(self, subject: Subject) -> None:
        if subject.kind == PLACEMENT and (repository := self.repositories.get(subject.repo)):
            self.placers[repository].follow_record()
        if subject.kind in BINDING or subject.kind == KNOWN:
            for cluster in [ref_of(subject.cluster)] if subject.cluster else self.members:
                self.deliver_again(subject.repo, cluster)

    def deliver_again(self, repo: str, cluster: Ref) -> None:
        """An empty `repo` means all."""
        for label, delivery in self.members[cluster].deliveries.items() if cluster in self.members else ():
            if repo in ("", label):
                delivery.wake()

    def _schedules(self, cluster: Cluster) -> tuple[Schedule, ...]:
        return tuple(
            schedule
            for schedule in self.config.schedules.values()
            if cluster.ref in (workspace := self._workspace(schedule.workspace)).home
            and cluster.ref in workspace.matching_any(schedule.spec.targets.clusters)
        )

    async def aclose(self) -> None:
        await self.tasks.close()
        await asyncio.gather(*(self._retire(repository) for repository in list(self._pollers)))
        await asyncio.gather(*(member.site.close() for member in self.members.values()))
        await asyncio.gather(self.configurer.close(), self.releases.close())
        self.interpreters.close()
        await self.save()

    def _chosen(self, config: Configuration) -> dict[Ref, Cluster]:
        names = self.inputs.clusters
        chosen = {
            ref: c
            for ref, c in config.clusters.items()
            if not names or c.name in names or "/".join(ref) in names
        }
        if missing := set(names) - {spelling for ref in chosen for spelling in (ref[1], "/".join(ref))}:
            known = ", ".join(sorted(cluster.name for cluster in config.clusters.values())[:10])
            raise UsageError(f"there is no cluster named {min(missing)}; the clusters include {known}")
        if (
            names
            and self.mode != "offline"
            and (aloof := [c for c in chosen.values() if not self.role.hears_of(c)])
        ):
            raise UsageError(
                f"cluster {aloof[0].name} is served only by `reconciler run --pull`, from inside it"
            )
        return chosen

    async def _interpreters_in(self, config: Configuration) -> Interpreters:
        def content(of: Configuration) -> object:
            return [document.value for document in of.interpreters], of.health_scripts

        if content(config) == content(self.config):
            return self.interpreters
        return await asyncio.to_thread(Interpreters, config.interpreters, config.health_scripts)

    def _use_interpreters(self, fresh: Interpreters) -> None:
        if fresh is self.interpreters:
            return
        self.interpreters.close()
        self.interpreters = fresh
        for member in self.members.values():
            member.site.use_interpreters(fresh)
            member.check()

    def _workspace(self, name: str) -> Workspace:
        if name not in self._workspaces:
            self._workspaces[name] = tenancy.workspace(self.config, name)
        return self._workspaces[name]

    def _repositories_in(
        self, config: Configuration, workspaces: dict[str, Workspace]
    ) -> list[tuple[Repository, Access]]:
        """A Repository for each GitRepo, which is the present one where that can serve. It starts nothing."""
        found = []
        for declared in config.repos.values() if self._follows else ():
            repo = tenancy.with_defaults(declared, tenancy.restrictions_on(config, declared.workspace))
            identity = identify(repo, with_paths=config.paths_identify)
            access = Access(repo, config.secrets_of(repo.workspace))
            if repo.workspace not in workspaces:
                workspaces[repo.workspace] = tenancy.workspace(config, repo.workspace)
            repository = self.repositories.get(identity.label)
            if repository is None or not repository.serves(repo):
                workspace, inputs = workspaces[repo.workspace], self.inputs
                repository = Repository(
                    identity, access, workspace, inputs.state_dir, self.decisions, inputs.opener
                )
            found.append((repository, access))
        return found

    async def _use_repositories(self, repositories: list[tuple[Repository, Access]]) -> None:
        kept = {}
        for repository, access in repositories:
            repo, workspace = access.repo, self._workspace(access.repo.workspace)
            repository.configure(access, workspace)
            if repository not in self._pollers:
                self._follow(repository)
            repository.refusal = tenancy.refusal(repo, tenancy.restrictions_on(self.config, repo.workspace))
            kept[repository.identity.label] = repository
            if not repo_targets(repo.spec, workspace):
                remedy = (
                    "check its targets"
                    if repo.spec.targets
                    else "give it targets, or declare a ClusterGroup named default"
                )
                log.warning(
                    "GitRepo %s selects no cluster of workspace %s; %s", repo.name, repo.workspace, remedy
                )
        self.repositories = kept
        for repository in self._pollers.keys() - kept.values():
            await self._retire(repository)
        for repository in kept.values():
            self.poll(repository)

    def _follow(self, repository: Repository) -> None:
        tasks, name = Tasks(), repository.identity.name
        self._pollers[repository] = (
            Worker(f"poll {name}", partial(self._refresh, repository), tasks, self.activity),
            tasks,
        )
        self.placers[repository] = Placer(self, repository, tasks, self.activity)
        repository.on_revised = partial(self._revised, repository)
        if self.mode == "run":
            tasks.start(repository.source.watch(partial(self.poll, repository)), f"watch {name}")

    async def _retire(self, repository: Repository) -> None:
        del self.placers[repository]
        await self._pollers.pop(repository)[1].close()
        await repository.source.close()

    async def _refresh(self, repository: Repository) -> float:
        await repository.refresh()
        for member in self.members.values():
            if (delivery := member.deliveries.get(repository.identity.label)) and delivery.awaits_poll:
                delivery.wake()
        return math.inf

    def _revised(self, repository: Repository) -> None:
        label = repository.identity.label
        self.rollouts.revised(label)
        self._note_all_tried()
        for cluster in self.members:
            self.deliver_again(label, cluster)
        if repository in self.placers and repository.revision and repository.revision.questions:
            self.placers[repository].wake()
        for listener in self.listeners:
            listener()


@contextlib.asynccontextmanager
async def started(
    inputs: Inputs, mode: Mode, prepare: Callable[[Engine], None] = lambda _: None, **options: float
) -> AsyncIterator[Engine]:
    try:
        private_folder(inputs.state_dir)
    except OSError as error:
        raise UsageError(
            f"cannot create the state directory {inputs.state_dir}: {error.strerror}; pass --state-dir"
        ) from None
    async with contextlib.aclosing(Engine(inputs, mode, **options)) as engine:
        prepare(engine)
        await engine.decisions.load()
        await engine.reload()
        yield engine
