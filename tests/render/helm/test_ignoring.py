"""Which files belong to a chart. tests/parity compares many more patterns with the real helm."""

import pytest

from reconciler.api import limits
from reconciler.api.errors import InputError
from reconciler.sources.charts.ignore import without_ignored
from tests.support.chart_servers import ChartServer, access, chart_files, config_map, tarball, under
from tests.support.git_servers import HttpServer

LISTS_FILES = {"templates/map.yaml": config_map("files: '{{ range $n, $_ := .Files }}{{ $n }} {{ end }}'")}
RETIRED = {".helmignore": "*.off\n", "templates/old.yaml.off": config_map("version: old", "old")}
READS_ENV = {"templates/map.yaml": config_map("env: {{ .Files.Get `.env` | quote }}")}
NAMES = ["a.ini", "tmp", "conf/a.ini", "conf/tmp/b", "templates/.x", "templates/deep/.x", "charts/s/a.ini"]


def retiring(name="app", **metadata):
    return chart_files(name=name, **metadata) | chart_files(RETIRED, name=name, **metadata)


@pytest.mark.parametrize(
    ("rules", "ignored"),
    [
        ("", []),
        ("a.ini", ["a.ini", "conf/a.ini", "charts/s/a.ini"]),
        ("/a.ini", ["a.ini"]),
        ("*/a.ini", ["conf/a.ini"]),
        ("# tmp\n tmp/ \r\n", ["conf/tmp/b"]),
        ("![^t]*", ["tmp", "conf/tmp/b", "templates/deep/.x"]),
        ("./a.ini\na*[", []),
    ],
)
def test_patterns(rules, ignored):
    kept = without_ignored(dict.fromkeys(NAMES, b"") | {".helmignore": rules.encode()}, "shop")
    assert set(NAMES) - kept.keys() == {"templates/.x", *ignored}


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("docs/**", "does not support '\\*\\*'"),
        ("[a-", "not a valid pattern"),
        ("a\\", "not a valid pattern"),
        ("*.yaml", "ignores Chart.yaml"),
        ("!README.md", "ignore all that does not match"),
        ("[" * 100_000, "limit of 1,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_what_helm_refuses_is_an_error_with_its_line(shop, line, problem):
    with pytest.raises(InputError, match=rf"^\.helmignore:2: .*{problem}"):
        shop.prepare(chart_files({".helmignore": f"*.off\n{line}\n"}))


def test_patterns_are_limited(shop):
    with pytest.raises(InputError, match=r"\.helmignore:1001: .* limit of 1,000 patterns"):
        shop.prepare(chart_files({".helmignore": "x\n" * 2000}))


def test_ignored_files_are_not_read(shop, monkeypatch):
    monkeypatch.setattr(limits, "BUNDLE_FILES", 20)
    shop.link("templates/gone.off", "../nowhere")
    files = retiring() | {f"vendor.off/{number}": "" for number in range(30)}
    assert shop.prepare(files).chart.ignored == ("templates/gone.off", "templates/old.yaml.off")
    with pytest.raises(InputError, match="passes 20 files"):
        shop.prepare({f".cache/{number}": "" for number in range(30)})


def test_files_sees_hidden_files_but_not_the_bundles_own(shop, tools):
    files = {
        ".env": "",
        ".helmignore": "conf/tmp",
        "conf/tmp/a": "",
        ".fleetignore": ".private",
        ".private": "",
    }
    files |= {"fleet.yaml": "helm: {valuesFiles: [prod.yaml]}", "prod.yaml": ""}
    assert shop.objects(chart_files(LISTS_FILES | files))["settings"]["data"] == {
        "files": ".env .helmignore "
    }


def test_a_name_that_no_archive_can_hold(runner):
    files = chart_files(LISTS_FILES | {"var\\x2dlib.mount": "", "..data": "", ".helmignore": "*.mount"})
    assert runner.data(files) == {"files": "..data var\\x2dlib.mount "}


def test_fleetignore_can_turn_helmignore_off(shop, tools):
    assert shop.objects(retiring() | {".fleetignore": ".helmignore"}).keys() == {"app", "old"}


@pytest.mark.parametrize("target", ["nowhere", "/nix/store/env"])
def test_a_hidden_file_that_cannot_be_read_fails_only_a_chart_that_reads_it(shop, target):
    shop.link(".env", target)
    assert shop.prepare(chart_files()).chart
    with pytest.raises(InputError, match=r"^\.env: .* leads (nowhere|outside)"):
        shop.prepare(chart_files(READS_ENV))


@pytest.mark.parametrize("linked", ["app/.helmignore", "app/.env", "lib/.helmignore", "lib/.env"])
def test_an_edit_behind_a_hidden_link_is_noticed(shop, linked):
    shop.configure(paths=["app"])
    shop.link(linked, "../shared")
    app = chart_files(dependencies=[{"name": "lib", "repository": "file://../lib"}])
    files = under("app", app) | under("lib", chart_files(name="lib")) | {"shared": ".helmignore\n"}
    recipe = shop.prepare(files, "shop-app")
    shop.scan({"README.md": "Unrelated."})
    assert recipe.current(shop.tree)
    shop.scan({"shared": "*.off\n"})
    assert not recipe.current(shop.tree)


def test_a_chart_from_git_is_a_folder(runner, repo):
    needs = [{"name": "db", "repository": "file://../db"}]
    repo.commit(under("app", retiring(dependencies=needs)) | under("db", retiring("db")))
    with HttpServer(repo.path.parent) as server:
        helm = {"chart": f"git::{server.url(repo)}//app"}
        assert runner.versions(helm=helm, given=access()).keys() == {"app", "db"}


def test_an_archive_is_taken_as_packed_unless_it_holds_sources(runner, tmp_path):
    with ChartServer(tmp_path) as server:
        server.pages["/app.tgz"] = tarball(under("app", retiring()))
        server.pages["/main.tar.gz"] = tarball(under("main/charts/app", retiring()))
        assert runner.versions(helm={"chart": f"{server.url}/app.tgz"}).keys() == {"app", "old"}
        assert runner.versions(helm={"chart": f"{server.url}/main.tar.gz//*/charts/app"}).keys() == {"app"}
