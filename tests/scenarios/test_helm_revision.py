"""`.Release.Revision` counts a bundle's releases on a cluster, and never causes one."""

import subprocess

import pytest

from tests.support import objects as o
from tests.support.bundles import chart
from tests.support.charts import PASSWORD

NUMBERED = o.config_map("step-{{ .Release.Revision }}", tag="{{ .Values.tag }}")


def steps(app):
    names = app.kubectl("get", "configmaps", "--output=jsonpath={.items[*].metadata.name}").split()
    return [name for name in names if name.startswith("step-")]


def options(tag, **more):
    return {"helm": {"releaseName": "app", "values": {"tag": tag, **more.pop("values", {})}}, **more}


@pytest.mark.parametrize("others", [{}, {"secret": PASSWORD}], ids=["shared", "random"])
def test_it_counts_the_releases_that_change_an_object(app, tools, tmp_path, others):
    def sync(tag, **more):
        app.repo.commit(chart("app", {"step": NUMBERED, **others}, fleet=options(tag, **more)))
        app.cli("sync")
        return steps(app)

    assert sync("a") == ["step-1"]
    assert sync("b") == ["step-2"]
    password = app.get("Secret", "db", "data")
    app.assert_quiet(tmp_path)
    assert sync("b", values={"unused": 1}) == ["step-2"]
    assert sync("b", allowEmpty=True) == ["step-2"]
    assert sync("b", forceSyncGeneration=1) == ["step-3"]
    assert app.get("Secret", "db", "data") == password
    base = app.repo.head
    assert sync("c", forceSyncGeneration=1) == ["step-4"]
    assert "reads .Release.Revision" in app.cli("plan", "--base", base, status=1)


def test_it_goes_on_from_helms_count(app, tools):
    app.repo.commit(chart("app", {"step": NUMBERED}, fleet=options("c")))
    for tag in "ab":
        command = ["helm", "upgrade", "--install", "app", app.repo.path / "app", f"--set=tag={tag}"]
        cluster = [f"--kubeconfig={app.server.kubeconfig}", f"--namespace={app.namespace}"]
        subprocess.run([*command, *cluster], check=True, capture_output=True)

    app.cli("sync")

    assert app.get("ConfigMap", "step-3", "data") == {"tag": "c"}
