"""References, credentials' patterns and archives."""

import base64
import contextlib
import io
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from reconciler.api import limits
from reconciler.api.errors import InputError, ReconcilerError
from reconciler.api.fleet import Helm
from reconciler.api.yaml_writer import write_documents
from reconciler.sources.charts.files import unpack_chart
from reconciler.sources.charts.logins import Keyring, matches
from reconciler.sources.charts.reference import parse_reference
from tests.support.chart_servers import access, tarball

quick = settings(derandomize=True, max_examples=200, deadline=None)


@pytest.mark.parametrize(
    ("chart", "expected"),
    [
        ("github.com/org/repo/charts/app", ("git", "https://github.com/org/repo", "charts/app", "")),
        ("github.com/org/repo//app?ref=v1", ("git", "https://github.com/org/repo", "app", "v1")),
        ("git::https://h.example/r//a/b?ref=x/y&depth=1", ("git", "https://h.example/r", "a/b", "x/y")),
        ("git@h.example:org/repo.git//app", ("git", "ssh://git@h.example/org/repo.git", "app", "")),
        ("git::ssh://git@h.example:2222/r?ref=main", ("git", "ssh://git@h.example:2222/r", "", "main")),
        ("https://h.example/r.git//app", ("git", "https://h.example/r.git", "app", "")),
        (
            "https://h.example/a.zip//app?archive=zip&k=v",
            ("archive", "https://h.example/a.zip?k=v", "app", ""),
        ),
        ("oci://h.example:5000/a/b:1.0.0", ("oci", "oci://h.example:5000/a/b", "", "1.0.0")),
    ],
)
def test_references(chart, expected):
    found = parse_reference(Helm(chart=chart), "fleet.yaml")
    assert (found.kind, str(found.url), found.subdir, found.version) == expected


@pytest.mark.parametrize(
    "chart",
    [
        "file:///srv/chart",
        "git::file:///srv/repo",
        "git::/srv/repo",
        "ssh://-oFlag/x",
        "s3::https://a/b",
        "oci://h/a b",
    ],
)
def test_references_that_are_refused(chart):
    with pytest.raises(InputError, match=r"fleet\.yaml: "):
        parse_reference(Helm(chart=chart), "fleet.yaml")


_pieces = st.sampled_from(
    ["https://", "oci://", "git::", "git@", "h.example", *"/:@?#[]%&= \n\0é", "//", "..", "99999", "ref="]
)
_addresses = st.lists(_pieces, max_size=7).map("".join)


@quick
@given(_addresses, _addresses)
def test_any_address_is_understood_or_refused(chart, repo):
    for helm in (
        Helm(chart=chart, repo=repo),
        Helm(chart="https://" + chart),
        Helm(chart="a", repo="oci://" + repo),
    ):
        with contextlib.suppress(InputError):
            found = parse_reference(helm, "fleet.yaml")
            assert found.url.host
            assert "@" not in URL(str(found).rpartition(" from ")[2]).raw_authority


@pytest.mark.parametrize(
    ("pattern", "url", "expected"),
    [
        ("https://charts.example.org", "https://charts.example.org/stable/", True),
        ("^https://charts.example.org.*", "https://CHARTS.example.org:8443/", True),
        (r"https://.*\.example\.org/", "https://a.b.example.org/x", True),
        (r"oci://ghcr\.io/team/.*", "oci://ghcr.io/team/app", True),
        ("git@git.example.org:team/", "ssh://git@git.example.org/team/app.git", True),
        ("https://charts.example.org", "https://charts.example.org.evil.test/", False),
        ("https://charts.example.org", "https://charts.example.organic/", False),
        ("https://charts.example.org", "https://charts.example.org@evil.test/", False),
        ("https://charts.example.org", "https://charts-example.org/", False),
        ("https://charts.example.org", "http://charts.example.org/", False),
        ("https://charts.example.org.*/stable", "https://charts.example.org.evil.test/stable", False),
        (r"https://.*\.example\.org/", "https://evil.test/.example.org/", False),
        (r".*charts\.example\.org", "ssh://charts.example.org@evil.test/", False),
        (r".*charts\.example\.org/", "https://evil.test/?charts.example.org/", False),
        ("https://h.example/team/", "https://h.example/team/../other/", False),
        ("https://h.example/team/", "https://h.example/team/%2e%2e%2fother/", False),
        (".*", "https://evil.test/", False),
        ("", "https://charts.example.org/", False),
    ],
)
def test_pattern_must_pin_the_host(pattern, url, expected):
    assert matches(pattern, URL(url)) is expected


@pytest.mark.parametrize(
    ("directory", "username"),
    [("apps/db", "exact"), ("apps/web", "glob"), ("apps/db/chart", "exact"), ("other", "general")],
)
def test_credentials_by_path(directory, username):
    key = base64.b64encode(b"key").decode()
    entries = {"apps/*": {"username": "glob"}, "apps/db": {"username": "exact", "sshPrivateKey": key}}
    found = access(
        {"username": "general", "password": "x"},
        {"paths": {"secrets-path.yaml": write_documents([entries]).encode()}},
        helmSecretNameForPaths="paths",
        helmRepoURLRegex="https://h.example/",
    )
    login = Keyring(found.repo, found.secrets, directory).login(URL("https://h.example/"))
    assert (login.username, login.ssh_key) == (username, b"key" if username == "exact" else b"")


def test_missing_secret_is_an_error():
    with pytest.raises(ReconcilerError, match="no Secret helm"):
        Keyring(access().repo, {}, "").login(URL("https://h.example/"))


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


@pytest.mark.parametrize("pack", [tarball, zipped])
def test_archives(pack, monkeypatch):
    files = {"./app/Chart.yaml": b"a", "app/templates/._x.yaml": b"", "app/charts/db/Chart.yaml": b"b"}
    assert unpack_chart(pack(files), "x") == {"Chart.yaml": b"a", "charts/db/Chart.yaml": b"b"}
    for name in ("app/../../x", "/x", "..\\x"):
        with pytest.raises(InputError, match="leads outside"):
            unpack_chart(pack(files | {name: b""}), "x")
    monkeypatch.setattr(limits, "BUNDLE_BYTES", limits.MIB)
    with pytest.raises(InputError, match="more than 1 MiB"):
        unpack_chart(pack(files | {"app/big": bytes(2 * limits.MIB)}), "x")


@quick
@given(st.sampled_from([tarball, zipped]), st.integers(0, 110), st.binary(min_size=1, max_size=3))
def test_damaged_archive_is_read_or_refused(pack, at, damage):
    data = pack({"app/Chart.yaml": b"name: app"})
    with contextlib.suppress(InputError):
        assert "Chart.yaml" in unpack_chart(data[:at] + damage + data[at + len(damage) :], "x")
