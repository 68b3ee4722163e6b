"""What is in Git, and random commits to it."""

import base64
import itertools
import shutil

from tests.support import objects as o

KINDS = ("ConfigMap", "Secret", "Deployment", "ServiceAccount")
VERSION = "example.com/version"
_FEWEST, _MOST = 12, 40


class Content:
    """`objects` maps each (kind, name) to its folder and version."""

    def __init__(self, repo, random):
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
        return f"app-{next(self._numbers)}"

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
        for folder in self.repo.path.glob("app-*"):
            shutil.rmtree(folder)
        files = {}
        for key, (folder, _) in self.objects.items():
            files |= {f"{folder}/fleet.yaml": "{}", f"{folder}/{key[1]}.yaml": self.manifest(key)}
        if f"{self.broken}/fleet.yaml" in files:
            files[f"{self.broken}/broken.yaml"] = "kind: [ConfigMap\n"
        self.left |= self._committed - self.objects.keys()
        self._committed = set(self.objects)
        self.head = self.repo.commit(files, f"Change {next(self._numbers)}")
        self._history.append((self.head, dict(self.objects)))
