"""A floating chart on a real cluster, while its server is away."""

from tests.support.app import App
from tests.support.chart_servers import chart_files, config_map
from tests.support.registry_pages import RegistryPages
from tests.support.wait import until

TAGS = "/v2/app/tags/list"


def test_a_running_bundle_outlasts_a_throttle_and_a_restart(cli, daemon, repo, server, namespace, serve):
    app = App(cli, daemon, repo, server, namespace)
    registry = RegistryPages(serve(tls=False))
    registry.publish("1.0.0")
    helm = {"repo": registry.url, "version": "^1"}
    repo.commit({"app/fleet.yaml": {"helm": helm}})
    tags = registry.server.pages[TAGS]
    registry.server.pages[TAGS] = lambda _: (502, {}, b"")
    app.start("--resync", "1s")
    until(lambda: "answered 502; no copy is cached" in app.daemon.log, describe=lambda: app.daemon.log)
    registry.server.pages[TAGS] = tags
    app.until("Ready")

    registry.server.requests.clear()
    repo.commit({"README.md": "A commit or a full check looks the chart up again."})
    until(lambda: (TAGS, None) in registry.server.requests)
    app.until("Ready")
    assert registry.pulls == ["manifests/1.0.0", "blobs"]

    app.daemon.kill()
    registry.server.requests.clear()
    registry.server.pages[TAGS] = lambda _: (429, {"Retry-After": "600"}, b"")
    for replicas in (2, 3):
        repo.commit({"app/fleet.yaml": {"helm": helm | {"values": {"replicas": replicas}}}})
        app.run()
        assert app.daemon.log.count("the cached copy (1.0.0) is used meanwhile") == 1
        app.daemon.kill()
    assert len(registry.server.requests) == 1
    assert app.get("ConfigMap", "app", "data") == {"version": "1.0.0"}


def test_an_older_cached_chart_neither_downgrades_nor_prunes(
    cli, daemon, repo, server, namespace, serve, tmp_path
):
    app = App(cli, daemon, repo, server, namespace)
    charts = serve(tls=False)
    charts.publish("1.0.0")
    repo.commit(
        {"app/fleet.yaml": {"helm": {"repo": f"{charts.url}/stable", "chart": "app", "version": "^1"}}}
    )
    app.cli("sync")
    added = {"templates/added.yaml": config_map("a: b", "added").encode()}
    charts.publish("1.1.0", files=chart_files(version="1.1.0") | added)
    app.cli("sync", "--state-dir", tmp_path / "elsewhere")

    index = charts.pages["/stable/index.yaml"]
    charts.pages["/stable/index.yaml"] = lambda _: (502, {}, b"")
    said = app.cli("sync", "--timeout", "2s", status=1)
    assert "the cached copy (1.0.0) may be older than what the cluster runs (1.1.0)" in said
    assert app.get("ConfigMap", "app", "data") == {"version": "1.1.0"}
    assert app.get("ConfigMap", "added", "data") == {"a": "b"}
    charts.pages["/stable/index.yaml"] = index
    app.cli("sync")
