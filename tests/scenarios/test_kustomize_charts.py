"""The charts of a kustomization keep their generated values, hide their secrets, and lose objects only by edits."""

import pytest

from tests.support import objects as o
from tests.support.bundles import Space
from tests.support.chart_servers import chart_files, under
from tests.support.charts import PASSWORD, finds
from tests.support.fleets import Fleet
from tests.support.removals import held, ledger_secrets, synced

pytestmark = pytest.mark.usefixtures("tools")


def local(name, **templates):
    files = {f"templates/{file}.yaml": content for file, content in templates.items()}
    return under(f"charts/{name}", chart_files(files, name=name))


def with_password(name, prefix=""):
    secret = prefix + PASSWORD.replace("name: db", f"name: {name}")
    settings = f"apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\n"
    settings += "data: {v: '{{ .Values.v }}', namespace: '{{ .Release.Namespace }}'}\n"
    return local(name, secret=secret, settings=settings)


def kustomization(versions, **fields):
    charts = [{"name": name, "valuesInline": {"v": v}} for name, v in versions.items()]
    return {"kustomization.yaml": {"helmCharts": charts, **fields}}


def test_a_password_changes_only_with_its_own_chart(cli, repo, server, tmp_path):
    fleet = Fleet(server, tmp_path, repo, {"one": {}, "two": {}})
    one, two = (Space(server, namespace) for namespace in fleet.namespaces.values())
    versions = {"db": 1, "cache": 1, "careful": 1}

    def passwords(files):
        repo.commit(files)
        assert held(synced(cli, "--config", fleet.path)) == {}
        return {name: one.secret(name)["password"] for name in versions}

    charts = with_password("db") | with_password("cache")
    charts |= with_password("careful", "{{ $_ := " + finds("Secret", "careful") + " }}\n")
    first = passwords(charts | kustomization(versions))
    assert two.secret("db")["password"] != first["db"]
    assert two.data("db")["namespace"] == fleet.namespaces["two"]
    assert cli("diff", "--config", fleet.path).returncode == 0

    assert passwords(kustomization(versions, commonAnnotations={"team": "a"})) == first

    edited = passwords(kustomization(versions | {"cache": 2, "careful": 2}))
    assert [name for name in versions if edited[name] != first[name]] == ["cache"]
    assert one.data("careful")["v"] == "2"

    for name in ledger_secrets(server, fleet.namespaces["one"]):
        server.delete("Secret", name, fleet.namespaces["one"])
    assert passwords({"README": "Text"}) == edited


def test_a_plan_shows_the_edit_and_neither_random_nor_encrypted_values(cli, repo, sops):
    entry = {"name": "db", "additionalValuesFiles": ["secret.yaml"]}
    files = with_password("db") | local("db", url=o.config_map("url", url="db://{{ .Values.token }}"))
    files["secret.yaml"] = sops.encrypt({"token": "hunter2"})
    repo.commit(files | {"kustomization.yaml": {"helmCharts": [entry | {"valuesInline": {"v": "old"}}]}})
    repo.commit({"kustomization.yaml": {"helmCharts": [entry | {"valuesInline": {"v": "new"}}]}})

    printed = cli("plan", repo.path, "--base", "HEAD~").stdout

    assert all(word in printed for word in ("data.v", "old", "new")), printed
    assert "data.password may change, being random" in printed
    assert not any(word in printed for word in ("data.url", "hunter2")), printed


def test_hooks_run_tests_do_not_and_an_unread_template_is_held(app, cli):
    def hook(event):
        return o.config_map(event, annotations={"helm.sh/hook": event})

    templates = {name: o.config_map(name) for name in ("kept", "moved", "deleted")}
    files = local("app", hook=hook("pre-install"), test=hook("test"), **templates)
    app.repo.commit(files | kustomization({"app": 1}))
    app.cli("sync")
    assert app.get("ConfigMap", "pre-install")
    assert not app.get("ConfigMap", "test")

    app.repo.move("charts/app/templates/moved.yaml", "charts/app/moved.yaml")
    app.repo.commit({"charts/app/templates/deleted.yaml": None})

    assert "charts/app/moved.yaml still declares it" in str(held(synced(cli, *app.source)))
    assert app.get("ConfigMap", "moved")
    assert not app.get("ConfigMap", "deleted")


def test_a_password_survives_its_charts_move_out_of_the_kustomization_and_back(app, tools):
    inside = {"kustomization.yaml": {"helmCharts": [{"name": "db", "releaseName": "db"}]}, "fleet.yaml": "{}"}
    outside = {
        "kustomization.yaml": None,
        "fleet.yaml": {"helm": {"chart": "charts/db", "releaseName": "db"}},
    }
    app.repo.commit(under("charts/db", chart_files({"templates/db.yaml": PASSWORD}, name="db")))
    passwords = set()
    for files in (inside, outside, inside):
        app.repo.commit(files)
        app.cli("sync")
        passwords.add(app.get("Secret", "db", "data", "password"))
    assert len(passwords) == 1
