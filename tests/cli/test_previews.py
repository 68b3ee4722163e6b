"""What the offline previews cover: a clone's names, chosen bundles, custom kinds and an application's revisions."""

import json

import pytest
import yaml

from reconciler.preview.selection import bundles_at
from reconciler.sources.git.checkout import Checkout
from tests.support import objects as o
from tests.support.clones import Clone
from tests.support.fleets import document
from tests.support.git_servers import HttpServer
from tests.support.repo import write_files

CHART = {"apiVersion": "v2", "name": "web", "version": "1.0.0"}


def bundle(name, *objects):
    return {f"{name}/fleet.yaml": "", f"{name}/all.yaml": list(objects)}


def rendered(done):
    return {
        obj["metadata"]["name"]: obj["metadata"].get("namespace") for obj in yaml.safe_load_all(done.stdout)
    }


def planned(done):
    assert done.returncode in (0, 1), done.stderr
    return [
        f"{change['action']} {change['name']} in {each['bundle']}"
        for each in json.loads(done.stdout)["bundles"]
        for group in each["groups"]
        for change in group["changes"]
    ]


@pytest.mark.parametrize(
    ("remote", "deployed", "same"),
    [
        ("git@git.example.org:Team/shop.git", "https://git.example.org/team/shop", True),
        ("ssh://git@git.example.org:2222/shop", "https://git.example.org:3000/shop.git", True),
        ("https://ada:password@git.example.org/shop", "ssh://git@git.example.org:2222/shop", True),
        ("forge:shop", "https://git.example.org/shop", True),
        ("/srv/git/shop/.git", "file:///srv/git/shop", True),
        ("../../../../../../../../../../srv/git/shop.git", "file:///srv/git/shop.git", True),
        ("http://git.example.org:81/shop", "http://git.example.org:82/shop", False),
        ("https://git.example.org/ada/shop", "https://git.example.org/team/shop", False),
        ("helper://git.example.org/shop", "https://git.example.org/shop", False),
    ],
)
def test_a_clone_is_recognised_by_any_spelling_of_a_remote(repo, remote, deployed, same):
    repo.git("config", "url.https://git.example.org/.insteadOf", "forge:")
    repo.git("remote", "add", "anything", remote)
    checkout = Checkout.around(str(repo.path))
    assert checkout.is_clone_of(deployed) is same
    assert "password" not in str(checkout.remotes)


@pytest.mark.parametrize(
    ("path", "expected"),
    [("apps", "db root web"), ("apps/web", "web"), ("apps/web/templates", "web"), ("docs", "root")],
)
def test_a_folder_is_covered_by_the_bundles_in_it_and_the_one_around_it(path, expected):
    folders = {"root": "", "web": "apps/web", "db": "apps/db", "other": "application"}
    assert sorted(bundles_at([path], folders)) == expected.split()


def test_a_clone_has_its_remotes_names_whatever_its_folder_is_called(cli, tools, repo, tmp_path):
    template = o.config_map("{{ .Release.Name }}")
    repo.commit({"web/fleet.yaml": "", "web/Chart.yaml": CHART, "web/templates/a.yaml": template})
    clone = Clone(repo, tmp_path / "work", "git@git.example.org:ada/fork.git")
    clone.git("remote", "add", "upstream", "https://git.example.org/team/shop.git")
    write_files(clone.path, {"untracked/a.yaml": "kind: ["})

    assert [*rendered(cli("render", ".", cwd=clone.path / "web"))] == ["shop-web"]
    assert [*rendered(cli("render", clone.path, "--name", "mine"))] == ["mine-web"]
    assert "bundle untracked:" in cli("render", clone.path / "untracked").stderr


def test_render_prints_what_renders_and_reports_every_kind_of_failure(cli, tools, repo):
    broken = {
        "syntax/a.yaml": "kind: [",
        "nameless/a.yaml": {"apiVersion": "v1", "kind": "ConfigMap"},
        "template/Chart.yaml": CHART,
        "template/templates/a.yaml": '{{ fail "unfit" }}',
        "base/kustomization.yaml": {"resources": ["missing.yaml"]},
    }
    files = {f"{path.split('/')[0]}/fleet.yaml": "" for path in broken} | broken
    files |= {"options/fleet.yaml": "helm: [", "typo/fleet.yaml": "namespase: x"}
    files |= {"values/fleet.yaml": {"helm": {"valuesFiles": ["none.yaml"]}}}
    repo.commit(files | bundle("a", o.config_map("first")) | bundle("z", o.config_map("last")))

    done = cli("render", repo.path)

    assert (done.returncode, [*rendered(done)]) == (1, ["first", "last"])
    assert all(f"error: bundle repo-{path.split('/')[0]}: " in done.stderr for path in files)
    chosen = cli("render", repo.path, "--bundle", "*-Z")
    assert (chosen.returncode, [*rendered(chosen)]) == (0, ["last"])


@pytest.mark.parametrize("command", [["render"], ["plan", "--base", "HEAD"]])
def test_a_pattern_that_matches_nothing_is_refused(cli, repo, command):
    repo.commit(bundle("apps/web", o.config_map("a")))
    done = cli(*command, repo.path, "--bundle", "*", "--bundle", "apps/web")
    assert (done.returncode, done.stdout) == (2, "")
    assert "--bundle apps/web matches no bundle; did you mean repo-apps-web?" in done.stderr


def test_a_crd_in_any_bundle_says_that_its_kind_has_no_namespace(cli, tools, repo):
    resources = [
        o.manifest("example.com/v1", kind, kind.lower()) for kind in ("Widget", "Gadget", "Local", "Other")
    ]
    files = bundle("app", *resources) | bundle("raw", o.crd("Widget", scope="Cluster"), o.crd("Local"))
    files |= {
        "chart/fleet.yaml": "",
        "chart/Chart.yaml": CHART,
        "chart/crds/a.yaml": o.crd("Gadget", scope="Cluster"),
    }
    repo.commit(files)
    expected = {"widget": None, "gadget": None, "local": "default", "other": "default"}
    assert rendered(cli("render", repo.path, "--bundle", "repo-app")) == expected

    resources[1]["spec"] = {"size": 2}
    write_files(repo.path, bundle("app", *resources) | {"app/fleet.yaml": "defaultNamespace: shop"})
    printed = cli("plan", repo.path, "--base", "HEAD").stdout
    assert "delete Local default/local" in printed
    assert "Widget" not in printed and printed.count("Gadget") == printed.count("update Gadget gadget") == 1


def test_a_narrowed_plan_is_a_part_of_the_whole_and_fetches_no_other_chart(cli, repo):
    def plan(*patterns):
        options = [f"--bundle={pattern}" for pattern in patterns]
        return planned(cli("plan", repo.path, "--base", "HEAD", "-o", "json", *options))

    moved, stays = o.config_map("moved"), o.config_map("stays")
    repo.commit(bundle("a", moved, stays) | bundle("b", o.config_map("b")) | bundle("c", o.config_map("c")))
    write_files(repo.path, bundle("a", stays) | bundle("b", o.config_map("b"), moved) | {"c": None})
    assert plan("repo-a") == []
    assert plan("repo-b") == ["move moved in repo-b"]
    assert plan("repo-c") == ["delete c in repo-c"]

    repo.commit()
    with HttpServer(repo.path.parent) as remote:
        elsewhere = {"helm": {"repo": remote.url(repo), "chart": "none"}}
        write_files(repo.path, bundle("a", o.config_map("stays", a="1")) | {"d/fleet.yaml": elsewhere})
        assert plan("repo-a") == ["update stays in repo-a"]
        assert not remote.requests


def configuration(**urls):
    repos = [
        document("GitRepo", name, repo=url, targets=[{"clusterName": "ams"}]) for name, url in urls.items()
    ]
    return {"config.yaml": [document("Cluster", "ams"), *repos]}


def test_an_applications_revisions_are_fetched_if_the_configuration_is_elsewhere(
    cli, repo, make_repo, tmp_path
):
    base = repo.commit({"a.yaml": [o.config_map("a"), o.config_map("b")]})
    repo.git("switch", "--create", "feature")
    repo.commit({"a.yaml": o.config_map("a")})
    repo.git("switch", "main")
    repo.commit({"c.yaml": o.config_map("c")})
    fleet = make_repo("fleet")

    def plan(config, *arguments):
        return cli("plan", "--config", config, *arguments, "-o", "json")

    with HttpServer(repo.path.parent) as remote:
        fleet.commit(configuration(shop=remote.url(repo)))
        assert planned(plan(fleet.path, "--base", base)) == ["create c in shop"]

        write_files(tmp_path / "plain", configuration(shop=remote.url(repo), bank="file:///nowhere"))
        assert "with --repo, such as bank, shop" in plan("plain", "--base", "main").stderr
        assert "did you mean shop?" in plan("plain", "--base", "main", "--repo", "shp").stderr
        done = plan("plain", "--repo", "shop", "--base", "main", "--head", "feature")
        assert sorted(planned(done)) == ["delete b in shop", "delete c in shop"]


def test_in_an_applications_clone_the_head_is_the_working_tree(cli, repo, make_repo, tmp_path):
    repo.commit({"a.yaml": [o.config_map("a"), o.config_map("b")]})
    clone = Clone(repo, tmp_path / "work", "git@127.0.0.1:team/shop")
    clone.git("worktree", "add", "-b", "feature", tmp_path / "tree")
    fleet = make_repo("fleet")
    fleet.commit(configuration(shop="https://127.0.0.1/team/shop.git", bank="file:///nowhere"))
    write_files(tmp_path / "tree", {"a.yaml": o.config_map("a")})

    def plan(config):
        return cli("plan", "--config", config, "--base", "origin/main", "-o", "json", cwd=tmp_path / "tree")

    assert planned(plan(fleet.path)) == ["delete b in shop"]
    Clone(fleet, tmp_path / "tree/fleet")
    assert planned(plan("fleet")) == ["delete b in shop"]


def test_a_named_gitrepo_beside_its_configuration_is_planned_alone(cli, repo):
    files = {"fleet/config.yaml": configuration(shop="../shop", bank="../bank")["config.yaml"]}
    repo.commit(files | bundle("shop", o.config_map("a")) | bundle("bank", o.config_map("b")))
    write_files(
        repo.path, bundle("shop", o.config_map("a", v="1")) | bundle("bank", o.config_map("b", v="1"))
    )

    done = cli("plan", "--config", "fleet", "--base", "HEAD", "--repo", "bank", "-o", "json", cwd=repo.path)

    assert planned(done) == ["update b in bank"]
