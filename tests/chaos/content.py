"""What is in Git, and random commits to it."""

import base64
import itertools
import shutil

from tests.support import objects as o
from tests.support.bundles import chart, raw
from tests.support.charts import PASSWORD, config_map_if, serves

KINDS = ("ConfigMap", "Secret", "Deployment", "ServiceAccount")
VERSION = "example.com/version"
REPOS = ("shop", "depot")  # Two GitRepos, each of which reads the folder of its name.
# What the charts and each GitRepo's first bundle deploy. No commit changes or removes these.
FIXTURES = {("Secret", "db"), ("ConfigMap", "gated"), ("ConfigMap", "shop"), ("ConfigMap", "depot")}
_FEWEST, _MOST = 12, 40


class Content:
    """`objects` maps each (kind, name) to its folder and version."""

    def __init__(self, repo, random, aggregated_api):
        self._api = aggregated_api
        self._vault, self._vault_options = "shop/vault", {}
        self._generation = 0
        self.repo, self._random, self._numbers = repo, random, itertools.count()
        self.objects, self.broken = {}, None
        self.left = set()  # What has been out of Git at some time since this was last cleared.
        self._history, self._committed = [], set()
        # Large enough that the ledger needs slices.
        self._padding = base64.b64encode(random.randbytes(9000)).decode()
        for _ in range(5):
            self.add_bundle()

    def edit(self):
        for key in self._some(3):
            self.objects[key] = self.objects[key][0], self._version()
        self._commit()

    def add(self):
        if len(self.objects) >= _MOST:
            return self.remove()
        self._add_to(self._folder())
        self._commit()

    def remove(self):
        self._drop(self._some(3))

    def remove_most(self):
        self._drop(self._random.sample(sorted(self.objects), len(self.objects) * 2 // 3))

    def add_bundle(self):
        if len(self.objects) >= _MOST:
            return self.remove_bundle()
        folder = self._new_folder()
        for _ in range(self._random.randint(2, 6)):
            self._add_to(folder)
        self._commit()

    def remove_bundle(self):
        self._drop(self._in(self._folder()))

    def move(self):
        self._put(self._some(3), self._folder())

    def rename(self):
        self._put(self._in(self._folder()), self._new_folder())

    def revert(self):
        self.objects = dict(self._random.choice(self._history[-6:])[1])
        self._commit()

    def force_push(self):
        del self._history[max(1, len(self._history) - self._random.randint(1, 3)) :]
        commit, objects = self._history[-1]
        self.repo.git("reset", "--hard", commit)
        self.objects = dict(objects)
        self._commit()

    def move_chart(self):
        """Renames the folder of the chart with the password, which may hand it to the other GitRepo."""
        self._vault = f"{self._random.choice(REPOS)}/vault-{next(self._numbers)}"
        self._commit()

    def edit_option(self):
        name, value = self._random.choice(
            [("allowEmpty", True), ("correctDrift", {"force": True}), ("helm", {"takeOwnership": True})]
        )
        if self._vault_options.pop(name, None) is None:
            self._vault_options[name] = value
        self._commit()

    def move_and_add(self):
        """A release that both creates an object and is handed some. Returns its bundle's name."""
        folder = self._folder()
        self._add_to(folder)
        self._put(self._some(2), folder)
        return f"{folder.partition('/')[0]}-{folder.replace('/', '-')}"

    def release_anew(self):
        """Changes every bundle, which lifts any rollback."""
        self._generation += 1
        self._commit()

    def mark_old_branch(self):
        """Points the branch `old` at an earlier commit."""
        self.repo.git("branch", "--force", "old", self._random.choice(self._history[-8:])[0])

    def break_file(self):
        self.broken = self._folder()
        self._commit()

    def mend_file(self):
        if self.broken:
            self.broken = None
            self._commit()

    def manifest(self, key):
        (kind, name), version = key, self.objects[key][1]
        marks = {"annotations": {VERSION: version}}
        if kind == "ConfigMap":
            return o.config_map(name, version=version, padding=self._padding, **marks)
        if kind == "Secret":
            return o.secret(name, version=version, **marks)
        if kind == "Deployment":
            return o.deployment(name, replicas=0, image=f"app:{version}", **marks)
        return o.service_account(name, **marks)

    def _version(self):
        return f"v{next(self._numbers)}"

    def _new_folder(self):
        return f"{self._random.choices(REPOS, (3, 1))[0]}/app-{next(self._numbers)}"

    def _folder(self):
        return self.objects[self._some(1)[0]][0]

    def _in(self, folder):
        return [key for key, (place, _) in self.objects.items() if place == folder]

    def _some(self, most):
        return self._random.sample(sorted(self.objects), self._random.randint(1, most))

    def _add_to(self, folder):
        self.objects[self._random.choice(KINDS), f"object-{next(self._numbers)}"] = folder, self._version()

    def _put(self, keys, folder):
        self.objects.update({key: (folder, self.objects[key][1]) for key in keys})
        self._commit()

    def _drop(self, keys):
        for key in keys:
            del self.objects[key]
        folder = self._new_folder()
        while len(self.objects) < _FEWEST:
            self._add_to(folder)
        self._commit()

    def _commit(self):
        files = chart(self._vault, {"db": PASSWORD}, fleet=dict(self._vault_options))
        files |= chart(
            "shop/gated", {"gated": config_map_if(serves(self._api), "gated")}, fleet={"allowEmpty": True}
        )
        for name in REPOS:
            shutil.rmtree(self.repo.path / name, ignore_errors=True)
            files |= raw(f"{name}/first", o.config_map(name))
        options = {"forceSyncGeneration": self._generation}
        for key, (folder, _) in self.objects.items():
            files |= {f"{folder}/fleet.yaml": options, f"{folder}/{key[1]}.yaml": self.manifest(key)}
        if f"{self.broken}/fleet.yaml" in files:
            files[f"{self.broken}/broken.yaml"] = "kind: [ConfigMap\n"
        self.left |= self._committed - self.objects.keys()
        self._committed = set(self.objects)
        self.head = self.repo.commit(files, f"Change {next(self._numbers)}")
        self._history.append((self.head, dict(self.objects)))
