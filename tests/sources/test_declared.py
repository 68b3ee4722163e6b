"""OCI artifacts as sources, and the sources and charts that Flux's objects declare."""

import base64
import json
import subprocess
import sys

import pytest

from reconciler.api.chart_origin import ChartOrigin
from reconciler.api.errors import InputError, ReconcilerError, TransientError, UsageError
from reconciler.api.fleet import Helm
from reconciler.api.tree import Tree
from reconciler.sources import urls
from reconciler.sources.declared import DeclaredSources
from tests.sources.reading import git_repo
from tests.support import chart_servers as charts
from tests.support.git_servers import SshServer, basic, program

pytestmark = pytest.mark.slow
LOGIN = {"username": charts.USER.encode(), "password": charts.PASSWORD.encode()}
CA = {"ca.crt": charts.AUTHORITY.certificate}
HOME = git_repo("https://git.example.org/platform")


@pytest.fixture
def registry(started, tmp_path):
    return started(charts.oci_registry(tmp_path, private=False))


@pytest.fixture
def push(registry, tmp_path):
    """Pushes a ConfigMap that is named after `name`, and returns the digest."""

    def push(tag, name):
        folder = tmp_path / "artifact"
        folder.mkdir(exist_ok=True)
        (folder / "map.yaml").write_text(charts.config_map("a: b", name))
        command = [program("flux", "flux"), "push", "artifact", f"{registry.url}/x:{tag}", f"--path={folder}"]
        return json.loads(subprocess.check_output([*command, "--source=s", "--revision=r", "-ojson"]))[
            "digest"
        ]

    return push


@pytest.fixture
def declared(run, git_cache):
    sources = DeclaredSources(git_cache)
    yield sources
    run(sources.close())


@pytest.fixture
def load(tools, state_dir):
    def load(helm, files=None, repository=None, **origin):
        given = {
            "tree": Tree(charts._Files(repository or {}), ""),
            "directory": "shop",
            "access": charts.access(),
        }
        origin = ChartOrigin(path="release.yaml", line=7, **origin)
        options = Helm.model_validate(helm)
        return charts.ChartRunner(state_dir).run(
            lambda each: each.load(files, options, origin=origin, **given)
        )

    return load


def test_a_tag_and_a_password_are_no_part_of_an_artifacts_identity():
    pin = "@sha256:" + "a" * 64
    for url in ("oci://h:5000/a/b:v1", f"oci://u:p@h:5000/a/b{pin}", f"oci://h:5000/a/b:v1{pin}"):
        assert urls.normalise(url) == "oci://h:5000/a/b"
    assert urls.redact(f"oci://u:p@h/a{pin}") == f"oci://h/a{pin}"


def test_a_source_follows_a_tag_and_downloads_nothing_twice(registry, push, follow, tmp_path):
    first = push("latest", "one")
    poll = follow(f"{registry.url}/x")
    assert f"sha256:{poll().commit}" == first
    assert poll() is poll()
    assert follow(f"{registry.url}/x")().commit == poll().commit
    assert (tmp_path / "log").read_text().count('"GET /v2/charts/x/blobs/') == 1
    push("latest", "two")
    assert b"two" in poll().tree.read("map.yaml")
    assert b"one" in follow(f"{registry.url}/x@{first}")().tree.read("map.yaml")
    with pytest.raises(UsageError, match="no branches"):
        follow(f"{registry.url}/x", branch="main")


def test_render_reads_an_artifact(registry, push, tmp_path):
    push("v1", "from-oci")
    command = [sys.executable, "-m", "reconciler", "render", f"{registry.url}/x:v1"]
    assert b"name: from-oci" in subprocess.check_output([*command, "--state-dir", tmp_path / "state"])


def test_plan_compares_two_tags(registry, push, tmp_path):
    push("v1", "before")
    push("v2", "after")
    command = [sys.executable, "-m", "reconciler", "plan", f"{registry.url}/x", "--base=v1", "--head=v2"]
    done = subprocess.run([*command, "--state-dir", tmp_path / "state"], capture_output=True, text=True)
    assert "before" in done.stdout and "after" in done.stdout, done.stderr


def test_a_digest_wins_over_a_range_and_that_over_a_tag(registry, push, declared, run):
    old, new = push("1.0.0", "old"), push("v1.1.0", "new")

    def chosen(**options):
        return "sha256:" + run(declared.oci(f"{registry.url}/x", insecure=True, **options)).commit

    assert chosen(tag="1.0.0", semver="1.x") == new
    assert chosen(semver="1.x", digest=old) == chosen(semver="1.x", semver_filter="^1") == old
    with pytest.raises(ReconcilerError, match="no layer of text/other"):
        chosen(tag="1.0.0", media_type="text/other")
    with pytest.raises(ReconcilerError, match="not a tag"):
        chosen(tag="../other")


def test_a_private_artifact_is_cached_only_for_its_login(
    tools, started, tmp_path, declared, run, follow, load
):
    registry = started(charts.oci_registry(tmp_path, private=True))
    digest = registry.publish("v1.2.0")
    url = f"{registry.url}/app"
    config = {"auths": {url.split("/")[2]: {"auth": charts.BASIC.split()[1]}}}
    docker = {".dockerconfigjson": json.dumps(config).encode()}
    assert run(declared.oci(url, digest=digest, login=docker, certificates=CA)).tree.read("app/Chart.yaml")
    with pytest.raises(TransientError, match=r"401.*secretRef"):
        run(declared.oci(url, digest=digest, certificates=CA))
    ca = base64.b64encode(CA["ca.crt"]).decode()
    assert follow(url, {"s": LOGIN}, clientSecretName="s", caBundle=ca, revision="^1")().commit == digest[7:]

    for helm in (
        {"chart": url, "version": "v1.2.0"},
        {"chart": url, "version": "1.x"},
        {"chart": f"{url}@{digest}"},
    ):
        chart = load(helm, secret=docker, certificates=CA, tracks_digest=True)
        assert f"version: 1.2.0+{digest[7:19]}\n".encode() in chart.files()["Chart.yaml"]
    with pytest.raises(TransientError, match=r"release\.yaml:7: .*401"):
        load({"chart": f"{url}@{digest}"}, certificates=CA, tracks_digest=True)


@pytest.mark.parametrize("passes", [False, True])
def test_another_host_gets_a_charts_login_only_if_asked(started, tmp_path, load, passes):
    home, other = started(charts.ChartServer(tmp_path, private=True)), started(charts.ChartServer(tmp_path))
    path = home.publish("1.0.0", urls=[f"{other.url}/app.tgz"])
    other.pages["/app.tgz"] = home.pages[path]
    load(
        {"repo": f"{home.url}/stable", "chart": "app"}, secret=LOGIN, certificates=CA, pass_credentials=passes
    )
    assert other.requests == [("/app.tgz", charts.BASIC if passes else None)]


def test_values_files_replace_a_charts_own(load):
    files = {
        "Chart.yaml": b"name: app\nversion: 1.0.0-rc.1+old\nappVersion: 1.10\n",
        "values.yaml": b"own: 1",
    }
    repository = {"a.yaml": b"x: {a: 1, b: 1}", "b.yaml": b"x: {b: 2}"}
    names = ("./a.yaml", "b.yaml", "c.yaml")
    chart = load(
        {}, files, repository, values_files=names, ignore_missing_values_files=True, version_suffix="abc.1"
    )
    assert chart.files()["values.yaml"].endswith(b"x:\n  a: 1\n  b: 2\n")
    assert b"own" not in chart.files()["values.yaml"]
    assert chart.files()["Chart.yaml"] == b"name: app\nappVersion: 1.10\nversion: 1.0.0-rc.1+abc.1\n"
    with pytest.raises(InputError, match=r"release\.yaml:7: there is no values file 'c\.yaml'"):
        load({}, files, repository, values_files=names)


def test_a_git_source_has_its_own_credentials_and_cache(repo, web, declared, run):
    commit = repo.commit({"a.yaml": "a: 1"})
    repo.git("tag", "v1.2.3")
    web.logins = [basic(charts.USER, charts.PASSWORD), "Bearer abc"]

    def fetch(revision, secret, url=None, **more):
        return run(
            declared.git(
                url or web.url(repo),
                revision,
                repo=HOME,
                secrets={"gitcredential": LOGIN},
                secret=secret,
                **more,
            )
        )

    assert fetch(commit, LOGIN) is fetch(commit, LOGIN)
    for revision in ("", "semver:1.2", "refs/tags/v1.2.3"):
        assert fetch(revision, {"bearerToken": b"abc"}).commit == commit
    with pytest.raises(TransientError, match="401"):
        fetch(commit, None)
    with pytest.raises(ReconcilerError, match="is not signed"):
        fetch(commit, LOGIN, signers={"ada": b"-----BEGIN PGP PUBLIC KEY BLOCK-----"})
    with pytest.raises(ReconcilerError, match="on this machine"):
        fetch("", LOGIN, repo.url)


def test_a_git_source_over_ssh_needs_its_own_key(repo, started, tmp_path, declared, run):
    commit = repo.commit({"a.yaml": "a: 1"})
    sshd = started(SshServer(tmp_path / "sshd"))
    secret = {"identity": sshd.secret["ssh-privatekey"], "known_hosts": sshd.secret["known_hosts"]}
    assert run(declared.git(sshd.url(repo), "", repo=HOME, secrets={}, secret=secret)).commit == commit
    with pytest.raises(ReconcilerError, match="identity and known_hosts"):
        run(declared.git(sshd.url(repo), "", repo=HOME, secrets={}, secret={}))
