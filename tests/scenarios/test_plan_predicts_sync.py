"""What `plan` says with no cluster is what `sync` then does to real ones."""

import json
import random

import pytest

from tests.support import objects as o
from tests.support.fleets import Fleet

ENVS = ("dev", "prod")
GUARDED = {"reconciler.gitops/allow-deletion": "false"}


class World:
    """Bundles of ConfigMaps, and the edits that people make to them."""

    def __init__(self, seed, fleet):
        self.random, self.fleet, self.serial = random.Random(seed), fleet, 0
        self.bundles = {}
        for size in (14, 3, 3, 2):
            self.add_bundle(size)

    def name(self):
        self.serial += 1
        return f"n{self.serial}"

    def some_bundle(self, least=1):
        return self.random.choice([b for b in self.bundles.values() if len(b["objects"]) >= least])

    def add_bundle(self, size=2):
        self.bundles[self.name()] = {
            "objects": {self.name(): "1" for _ in range(size)},
            "avoids": None,
            "kept": False,
        }

    def add_object(self):
        self.some_bundle(0)["objects"][self.name()] = "1"

    def edit(self):
        objects = self.some_bundle()["objects"]
        objects[self.random.choice(list(objects))] = self.name()

    def remove_object(self):
        objects = self.some_bundle()["objects"]
        del objects[self.random.choice(list(objects))]

    def hand_over(self):
        name, value = self.some_bundle()["objects"].popitem()
        self.some_bundle(0)["objects"][name] = value

    def rename(self):
        self.bundles[self.name()] = self.bundles.pop(self.random.choice(list(self.bundles)))

    def remove_bundle(self):
        del self.bundles[self.random.choice(list(self.bundles)[1:])]

    def gut(self):
        objects = max((bundle["objects"] for bundle in self.bundles.values()), key=len)
        for name in list(objects)[1:]:
            del objects[name]

    def retarget(self):
        self.some_bundle()["avoids"] = self.random.choice(ENVS)

    def relabel(self):
        labels = self.fleet.labels[self.random.choice(list(self.fleet.labels))]
        labels["env"] = ENVS[labels["env"] == ENVS[0]]

    def keep(self):
        self.some_bundle()["kept"] = True

    def commit(self):
        files = {"apps": None} if (self.fleet.repo.path / "apps").exists() else {}
        for name, bundle in self.bundles.items():
            avoided = {"clusterSelector": {"matchLabels": {"env": bundle["avoids"]}}, "doNotDeploy": True}
            options = {
                "keepResources": bundle["kept"],
                "targetCustomizations": [avoided] if bundle["avoids"] else [],
            }
            files[f"apps/{name}/fleet.yaml"] = options
            for key, value in bundle["objects"].items():
                guard = GUARDED if int(key[1:]) % 9 == 0 else None
                files[f"apps/{name}/{key}.yaml"] = o.config_map(key, annotations=guard, value=value)
        self.fleet.write()
        self.fleet.repo.commit(files)


def live(fleet):
    return {
        (cluster, obj["metadata"]["name"]): obj["data"]["value"]
        for cluster, namespace in fleet.namespaces.items()
        for obj in fleet.server.list("ConfigMap", namespace)
    }


@pytest.mark.parametrize("seed", [1, 2])
def test_plan_predicts_sync(cli, repo, server, seed):
    (repo.path / "config").mkdir()
    fleet = Fleet(
        server, repo.path / "config", repo, {"a": {"env": "dev"}, "b": {"env": "prod"}, "c": {"env": "prod"}}
    )
    fleet.repo_spec = {"paths": ["apps"]}
    world, seen = World(seed, fleet), set()
    edits = [
        "add_bundle",
        "add_object",
        "edit",
        "remove_object",
        "hand_over",
        "rename",
        "remove_bundle",
        "gut",
        "retarget",
        "relabel",
        "keep",
    ]
    edits = [*world.random.sample(edits, len(edits)), *world.random.sample(edits, 4)]
    world.commit()
    assert cli("sync", "--config", fleet.path).returncode == 0

    for start in range(0, len(edits), 3):
        for edit in edits[start : start + 3]:
            getattr(world, edit)()
        world.commit()
        plan = json.loads(cli("plan", "--config", fleet.path, "--base", "HEAD~1", "-o", "json").stdout)
        expected, held = live(fleet), set()
        for group in (group for bundle in plan["bundles"] for group in bundle["groups"]):
            for change, cluster in ((change, c) for change in group["changes"] for c in group["clusters"]):
                seen.add(action := change["action"])
                place = cluster, change["name"]
                if action == "delete":
                    del expected[place]
                elif action == "hold":
                    held.add(place)
                elif action in ("create", "update"):
                    field = next(field for field in change["fields"] if field["path"].startswith("data"))
                    assert action == "create" or field["before"] == expected[place]
                    expected[place] = field["after"]["value"] if action == "create" else field["after"]

        targets = json.loads(cli("sync", "--config", fleet.path, "-o", "json").stdout)["targets"]

        assert live(fleet) == expected
        assert {(target["cluster"], each["name"]) for target in targets for each in target["held"]} == held
        if held:
            assert cli("sync", "--config", fleet.path, "--approve").returncode == 0
    assert seen >= {"create", "update", "delete", "hold"}
