"""What a floating chart costs, and what it does while its server is away. Each load is one after a restart."""

import hashlib
import logging
import os
import time
from email.utils import formatdate

import pytest
import yaml

from reconciler.api.errors import TransientError
from reconciler.runtime import clock
from reconciler.sources import fetch_record
from reconciler.sources.charts import web
from reconciler.sources.charts.cache import ChartCache, Download
from tests.support.chart_servers import chart_files, tarball, under
from tests.support.git_servers import HttpServer
from tests.support.registry_pages import RegistryPages

INDEX = "/stable/index.yaml"


@pytest.fixture
def version_of(runner):
    return lambda helm: yaml.safe_load(runner.load(helm=helm).files()["Chart.yaml"])["version"]


@pytest.fixture
def skip_ahead(monkeypatch):
    return lambda seconds: monkeypatch.setattr(clock, "timestamp", lambda: time.time() + seconds)


def conditional(body, statuses, modified=None):
    """A page that has an ETag, or else the time `modified`. It adds each status to `statuses`."""
    header, condition, value = "ETag", "If-None-Match", f'W/"{hashlib.sha256(body).hexdigest()}"'
    if modified:
        header, condition, value = "Last-Modified", "If-Modified-Since", formatdate(modified, usegmt=True)

    def page(request):
        statuses.append(304 if request.headers[condition] == value else 200)
        return statuses[-1], {header: value}, body if statuses[-1] == 200 else b""

    return page


def in_repository(server, chart="app"):
    return {"repo": f"{server.url}/stable", "chart": chart, "version": "^1"}


def archive(version):
    return tarball(under("app", chart_files(version=version)))


def fail(server, status, headers=None):
    """Returns the pages that the server had."""
    pages = dict(server.pages)
    server.pages.update(dict.fromkeys(pages, lambda _: (status, headers or {}, b"<html>Back soon</html>")))
    server.requests.clear()
    return pages


def test_a_registry_is_not_pulled_from_until_the_chart_changes(serve, version_of):
    registry = RegistryPages(serve())
    registry.publish("1.0.0")
    registry.publish("1.5.0", image=True)
    registry.publish("1.0.0", "latest")
    ranged, latest = ({"repo": registry.url, "version": version} for version in ("^1", "latest"))
    assert [version_of(ranged), version_of(latest)] == ["1.0.0", "1.0.0"]
    registry.pulls.clear()
    registry.server.requests.clear()
    assert [version_of(ranged), version_of(latest)] == ["1.0.0", "1.0.0"]
    assert registry.pulls == []
    assert len(registry.server.requests) == 5  # Two lists of tags, and three HEADs.

    registry.publish("1.1.0")
    assert version_of(ranged) == "1.1.0"
    assert registry.pulls == ["manifests/1.1.0", "blobs"]
    registry.publish("1.2.0", "latest")
    assert version_of(latest) == "1.2.0"


def test_a_registry_that_tells_no_digest_is_trusted_not_to_move_a_version(serve, version_of):
    registry = RegistryPages(serve())
    registry.tells_digests = False
    registry.publish("1.0.0")
    registry.publish("1.0.0", "latest")
    for _ in range(2):
        registry.pulls.clear()
        assert {version_of({"repo": registry.url, "version": v}) for v in ("^1", "latest")} == {"1.0.0"}
    assert registry.pulls == ["manifests/latest"]


@pytest.mark.parametrize("modified", [None, 1_000_000_000])
def test_an_unchanged_index_is_not_downloaded_again_for_any_chart(serve, version_of, state_dir, modified):
    server, statuses = serve(), []
    server.publish("1.0.0")
    server.publish("1.0.0", "db")
    server.pages[INDEX] = conditional(server.pages[INDEX], statuses, modified)
    assert [version_of(in_repository(server, name)) for name in ("app", "app", "db")] == ["1.0.0"] * 3
    assert statuses == [200, 304, 304]

    server.publish("1.1.0", "db")
    server.pages[INDEX] = conditional(server.pages[INDEX], statuses, modified and modified + 1)
    assert [version_of(in_repository(server, name)) for name in ("db", "app")] == ["1.1.0", "1.0.0"]
    assert statuses[3:] == [200, 304]
    archives = [path for path, _ in server.requests if path != INDEX]
    assert archives == ["/stable/app-1.0.0.tgz", "/stable/db-1.0.0.tgz", "/stable/db-1.1.0.tgz"]
    assert len(list((state_dir / "charts").glob("*.archive"))) == 4  # The former index has gone.


def test_a_date_that_is_not_yet_past_is_no_proof(serve, version_of):
    server, modified = serve(), time.time() + 60
    for version in ("1.0.0", "1.1.0"):
        server.pages["/app.tgz"] = conditional(archive(version), [], modified)
        assert version_of({"chart": f"{server.url}/app.tgz"}) == version


def test_an_archive_is_asked_for_conditionally_also_behind_a_redirect(serve, version_of):
    server, statuses = serve(), []
    helm = {"chart": f"{server.url}/latest.tgz"}
    for name, version in (("/a.tgz", "1.0.0"), ("/b.tgz", "1.1.0")):
        server.pages[name] = conditional(archive(version), statuses, 1_000_000_000)
        server.pages["/latest.tgz"] = lambda _, name=name: (302, {"Location": name}, b"")
        assert [version_of(helm), version_of(helm)] == [version, version]
    assert statuses == [200, 304, 304, 200, 304]


@pytest.mark.parametrize("status", [429, 503])
def test_a_throttling_server_gets_no_request_until_its_time_is_up(serve, version_of, skip_ahead, status):
    server = serve()
    server.publish("1.0.0")
    server.publish("1.0.0", "db")
    version_of(in_repository(server))
    server.publish("1.1.0")
    pages = fail(server, status, {"Retry-After": "600"})
    assert version_of(in_repository(server)) == "1.0.0"
    server.pages = pages

    web.THROTTLES.by_server.clear()  # As in a new process.
    skip_ahead(590)
    assert version_of(in_repository(server)) == "1.0.0"
    with pytest.raises(TransientError, match=rf"db from .* answered {status}, .* until .* no copy is cached"):
        version_of(in_repository(server, "db"))
    assert len(server.requests) == 1
    skip_ahead(601)
    assert version_of(in_repository(server)) == "1.1.0"


@pytest.mark.parametrize("kind", ["repository", "registry", "archive"])
def test_the_cached_chart_stands_in_during_an_outage_but_not_after_a_refusal(serve, version_of, caplog, kind):
    server = serve()
    registry = RegistryPages(server)
    registry.publish("1.0.0")
    server.pages["/app.tgz"] = server.pages[server.publish("1.0.0")]
    helm = {
        "repository": in_repository(server),
        "registry": {"repo": registry.url},
        "archive": {"chart": f"{server.url}/app.tgz"},
    }[kind]
    version_of(helm)
    for status in (401, 404):
        fail(server, status)
        with pytest.raises(TransientError, match=f"answered {status}"):
            version_of(helm)
    for status in (500, 502, 200):
        fail(server, status)
        assert version_of(helm) == "1.0.0"
    server.__exit__()
    caplog.clear()
    with fetch_record.recording() as fetches:
        assert version_of(helm) == "1.0.0"
    assert [fetch.outage.startswith("cannot fetch") for fetch in fetches] == [True]
    (record,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "cannot fetch" in record.message and "the cached copy" in record.message


def test_a_branch_stays_where_it_last_was_while_its_server_throttles(repo, version_of, skip_ahead):
    first = repo.commit(chart_files(version="1.0.0"))
    with HttpServer(repo.path.parent) as server:
        helm = {"chart": f"git::{server.url(repo)}"}
        version_of(helm)
        repo.commit(chart_files(version="1.1.0"))
        version_of(helm)
        repo.git("reset", "--hard", first)
        version_of(helm)

        server.requests.clear()
        server.intercept = lambda _: (429, {"Retry-After": "600"}, b"")
        repo.commit(chart_files(version="1.2.0"))
        assert [version_of(helm), version_of(helm)] == ["1.0.0", "1.0.0"]
        assert len(server.requests) == 1
        server.intercept = lambda _: None
        skip_ahead(601)
        assert version_of(helm) == "1.2.0"
    assert version_of(helm) == "1.2.0"


def test_a_chart_that_a_daemon_runs_does_not_expire(tmp_path):
    running = ChartCache(tmp_path)
    running.keep("key", Download.of(b"chart"))
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    running.collect()
    ChartCache(tmp_path).collect()
    assert ChartCache(tmp_path).get("key").data == b"chart"


def test_a_cache_of_an_earlier_release_is_read(tmp_path):
    sha256 = hashlib.sha256(b"chart").hexdigest()
    (tmp_path / f"{sha256}.archive").write_bytes(b"chart")
    (tmp_path / "key.name").write_text(sha256)
    assert ChartCache(tmp_path).get("key").data == b"chart"


@pytest.mark.parametrize(
    ("cached", "running", "allowed"),
    [
        ("1.1.0", "1.1.0", True),
        ("1.10.0", "1.9.0", True),
        ("1.0.0", "1.0.0\n2.0.0", True),
        ("1.0.0", "1.1.0", False),
        ("1.0.0+a", "1.0.0+b", False),
        ("1.0.0", "", False),
        ("commit b", "commit a", False),
    ],
)
def test_an_unconfirmed_chart_must_be_no_step_back(cached, running, allowed):
    fetch_record.refuse_downgrade([fetch_record.Fetch("app", cached, "")], {"app": running})
    unconfirmed = [fetch_record.Fetch("app", cached, "it is down")]
    if allowed:
        fetch_record.refuse_downgrade(unconfirmed, {"app": running})
    else:
        with pytest.raises(TransientError, match="may be older than what the cluster runs"):
            fetch_record.refuse_downgrade(unconfirmed, {"app": running})
