from tests.support import objects as o
from tests.support.fleets import Fleet


def test_a_rename_with_a_mistyped_selector_is_held(cli, server, tmp_path, repo):
    fleet = Fleet(server, tmp_path, repo, {"one": {"env": "prod"}})

    def only(env):
        return {"overrideTargets": [{"clusterSelector": {"matchLabels": {"env": env}}}]}

    other = {"other/fleet.yaml": "", "other/map.yaml": o.config_map("other")}
    repo.commit({"shop/fleet.yaml": only("prod"), "shop/app.yaml": o.config_map("app"), **other})
    assert cli("sync", "--config", fleet.path).returncode == 0

    repo.git("mv", "shop", "store")
    repo.commit({"store/fleet.yaml": only("prdo")})

    assert "lost more than half of its clusters" in cli("sync", "--config", fleet.path).stdout
    assert fleet.get("one")
