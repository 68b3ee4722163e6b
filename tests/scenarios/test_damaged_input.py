"""Input that is damaged, incomplete or only a pointer fails its bundle, and costs no object."""

import shutil
import sys

import pytest

from reconciler.api.yaml_writer import write_documents
from tests.support import objects as o
from tests.support.chart_servers import chart_files
from tests.support.fleets import Fleet
from tests.support.removals import alive
from tests.support.repo import write_files
from tests.support.wait import until

FIRST = write_documents([o.config_map("first")])
SECOND = write_documents([o.config_map("second")])
STYLES = {
    "raw": ("app.yaml", {}),
    "overlay": ("overlays/live/app.yaml", {"fleet.yaml": "yaml: {overlays: [live]}"}),
    "template": ("templates/app.yaml", chart_files({})),
    "kustomize": ("app.yaml", {"kustomization.yaml": "resources: [app.yaml]"}),
}


@pytest.mark.parametrize("style", STYLES)
def test_a_forgotten_separator_deletes_nothing(app, style):
    path, others = STYLES[style]
    app.repo.commit({path: FIRST, **others})
    app.cli("sync")
    before = alive(app.server, "ConfigMap", app.namespace)

    app.repo.commit({path: FIRST + SECOND})
    for command in ("validate", "sync"):
        said = app.cli(command, status=1)
        assert path in said and "a second manifest overwrites the one above it" in said
    assert alive(app.server, "ConfigMap", app.namespace) == before

    app.repo.commit({path: f"{FIRST}---\n{SECOND}"})
    app.cli("sync")
    assert app.uid("ConfigMap", "first") == before["first"] and app.uid("ConfigMap", "second")


def test_a_forgotten_separator_in_the_configuration_is_refused(cli, repo, server, tmp_path):
    fleet = Fleet(server, tmp_path, repo, {"one": {}, "two": {}})
    repo.commit({"app.yaml": o.config_map("app", version="1")})
    assert cli("sync", "--config", fleet.path).returncode == 0

    fleet.path.write_text(fleet.path.read_text().replace("---\n", "", 1))
    done = cli("sync", "--config", fleet.path)
    assert done.returncode == 2 and "a second manifest overwrites" in done.stderr
    assert fleet.versions() == {"one": "1", "two": "1"}


def test_a_broken_link_in_the_configuration_is_refused(cli, repo, server, tmp_path):
    (tmp_path / "config").mkdir()
    Fleet(server, tmp_path / "config", repo, {"one": {}})
    (tmp_path / "config/more.yaml").symlink_to("gone.yaml")
    done = cli("sync", "--config", tmp_path / "config")
    assert done.returncode == 2 and "more.yaml: this symbolic link leads nowhere" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")
def test_a_file_that_is_being_written_at_start_is_not_empty(app, tmp_path):
    folder = tmp_path / "folder"
    write_files(folder, {"first.yaml": FIRST, "second.yaml": SECOND})
    app.source = (folder, "--namespace", app.namespace)
    app.cli("sync")
    before = alive(app.server, "ConfigMap", app.namespace)

    with (folder / "second.yaml").open("w") as output:
        assert "it is being written" in app.cli("sync", status=1)
        app.start()
        until(lambda: "it is being written" in str(app.daemon.status()))
        assert alive(app.server, "ConfigMap", app.namespace) == before
        output.write(write_documents([o.config_map("second", key="new")]))
    app.until_data("second", {"key": "new"})
    assert alive(app.server, "ConfigMap", app.namespace) == before


def written(content):
    return lambda repo: write_files(repo.path, {"app/second.yaml": content})


def check_out_links_as_text(repo):
    (repo.path / "app/v1.2").unlink()
    repo.git("-c", "core.symlinks=false", "checkout", "app/v1.2")


DAMAGE = {
    "Git LFS pointer": written("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 3\n"),
    "git-annex pointer": written("/annex/objects/SHA256E-s3--ab.yaml\n"),
    "only NUL bytes": written(b"\0" * 64),
    "checked out as a text file": check_out_links_as_text,
    "leads nowhere": lambda repo: shutil.rmtree(repo.path / "linked"),
    "submodule is not checked out": lambda repo: repo.git("submodule", "deinit", "--force", "app/module"),
    "sparse checkout leaves it out": lambda repo: repo.git(
        "sparse-checkout", "set", "--skip-checks", "linked", "app/module"
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_an_incomplete_checkout_deletes_nothing(app, repo, make_repo, message):
    module = make_repo("module")
    module.commit({"a.yaml": o.config_map("in-module")})
    repo.git("-c", "protocol.file.allow=always", "submodule", "add", module.url, "app/module")
    (repo.path / "app/v1.2").symlink_to("../linked")
    files = {"app/first.yaml": FIRST, "app/second.yaml": SECOND, "app/sub/a.yaml": o.config_map("below")}
    repo.commit(files | {"linked/a.yaml": o.config_map("linked")})
    app.source = (repo.path, "--path", "app", "--namespace", app.namespace)
    app.cli("sync")
    before = alive(app.server, "ConfigMap", app.namespace)
    assert len(before) == 5

    DAMAGE[message](repo)
    assert message in app.cli("sync", status=1)
    assert alive(app.server, "ConfigMap", app.namespace) == before
