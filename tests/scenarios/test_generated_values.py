"""A chart's random values change only when its own files or values do."""

import subprocess

import pytest

from tests.support import objects as o
from tests.support.bundles import Space, chart, hook, states
from tests.support.charts import PASSWORD, finds
from tests.support.fleets import Fleet
from tests.support.removals import alive, held, ledger_secrets, synced
from tests.support.wait import until

pytestmark = pytest.mark.usefixtures("tools")

STAMPED = o.config_map("stamped", at="{{ now | unixEpoch }}", v="{{ .Values.v }}")
NAMED_AT_RANDOM = o.service_account("job-{{ randAlpha 8 | lower }}")
SERVICE = (
    "apiVersion: v1\nkind: Service\nmetadata: {name: '{{ .Release.Name }}'}\nspec: {ports: [{port: 80}]}\n"
)


def password(app):
    return Space(app.server, app.namespace).secret("db")["password"]


def lose_ledger(app):
    for name in ledger_secrets(app.server, app.namespace):
        app.delete("Secret", name)


def test_no_option_changes_a_generated_value(cli, repo, server, tmp_path):
    fleet, options = Fleet(server, tmp_path, repo, {"one": {}}), {}
    space = Space(server, fleet.namespaces["one"])
    templates = {"db": PASSWORD, "stamped": STAMPED, "job": NAMED_AT_RANDOM}

    def generated():
        repo.commit(chart("db", templates, fleet=options))
        fleet.write()
        assert held(synced(cli, "--config", fleet.path)) == {}
        return space.secret("db"), space.data("stamped")["at"], space.names("ServiceAccount")

    first = generated()
    fleet.repo_spec = {"keepResources": True, "correctDrift": {"enabled": True, "force": True}}
    assert generated() == first
    options |= {"allowEmpty": True, "forceSyncGeneration": 2, "helm": {"skipSchemaValidation": True}}
    options |= {"diff": {"comparePatches": [{"kind": "Service", "jsonPointers": ["/spec"]}]}}
    assert generated() == first

    options["helm"]["values"] = {"v": "2"}
    assert generated()[0] != first[0]


def test_an_edit_that_does_not_show_in_the_output_keeps_the_password(app):
    app.repo.commit(chart("db", {"db": PASSWORD}))
    app.cli("sync")
    first = password(app)

    app.repo.commit(
        chart("db", {"db": "# A comment.\n" + PASSWORD}, fleet={"helm": {"values": {"unused": 1}}})
    )
    app.cli("sync")

    assert password(app) == first


def test_a_lost_ledger_keeps_the_password_and_gives_it_to_a_missing_copy(app):
    url = "apiVersion: v1\nkind: Secret\nmetadata: {name: url}\nstringData: {url: 'db://app:{{ $p }}@db'}\n"
    shared = "{{ $p := randAlphaNum 16 }}\n" + PASSWORD.replace("randAlphaNum 16", "$p") + "---\n" + url
    app.repo.commit(chart("db", {"db": shared, "settings": o.config_map("settings", colour="red")}))
    app.cli("sync")
    first = password(app)
    lose_ledger(app)
    app.delete("Secret", "url")
    app.patch("ConfigMap", "settings", {"data": {"colour": "drifted"}})

    app.cli("sync")

    assert password(app) == first and app.get("ConfigMap", "settings", "data") == {"colour": "red"}
    assert Space(app.server, app.namespace).secret("url") == {"url": f"db://app:{first}@db"}


def test_an_object_that_is_named_after_its_password_outlasts_the_ledger_and_a_kustomization(app):
    name = "db-{{ $p | sha256sum | trunc 12 }}"
    named = PASSWORD.replace("randAlphaNum 16", "$p").replace("{name: db}", f"{{name: '{name}'}}")
    user = f"apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: user}}\ndata: {{secret: '{name}'}}\n"
    space = Space(app.server, app.namespace)

    def generated():
        app.cli("sync")
        [found] = [each for each in space.names("Secret") if each.startswith("db-")]
        assert space.data("user") == {"secret": found}
        return found, space.secret(found)

    app.repo.commit(chart("db", {"db": "{{ $p := randAlphaNum 16 }}\n" + named + "---\n" + user}))
    first = generated()
    lose_ledger(app)
    assert generated() == first
    app.repo.commit({"db/kustomization.yaml": "commonAnnotations: {team: shop}\n"})
    assert generated() == first


def test_a_lost_ledger_runs_no_install_hook_and_keeps_a_hooks_password(cli, app):
    as_hook = PASSWORD.replace(
        "{name: db}", "{name: db, annotations: {helm.sh/hook: 'pre-install,pre-upgrade'}}"
    )
    files = chart("db", {"db": as_hook, "settings": o.config_map("settings")})
    app.repo.commit(files)
    app.cli("sync")
    first = password(app)
    lose_ledger(app)

    app.repo.commit({"db/templates/wipe.yaml": hook("wipe", "pre-install")})
    synced(cli, *app.source)

    assert password(app) == first and app.get("Job", "wipe") is None


def test_taking_over_from_helm_and_from_another_repository_keeps_the_password(app, server, environment):
    files = chart("db", {"db": PASSWORD}, fleet={"helm": {"releaseName": "db", "takeOwnership": True}})
    app.repo.commit(files)
    install = ["helm", "install", "db", app.repo.path / "db", "--namespace", app.namespace]
    subprocess.run(install, env=environment(), check=True, capture_output=True)
    first = password(app)

    app.cli("sync")
    assert password(app) == first
    app.cli("sync", "--name", "successor", "--approve")
    assert password(app) == first
    assert "successor" in app.get("Secret", "db", "metadata", "labels", "reconciler.gitops/repo")


def test_reverting_a_release_that_was_rolled_back_keeps_the_password(app):
    def release(**templates):
        files = chart("db", {"db": PASSWORD, **templates}, fleet={"helm": {"atomic": True}})
        app.repo.commit({"db": None} if (app.repo.path / "db").exists() else {})
        app.repo.commit(files)

    release()
    app.cli("sync")
    first = password(app)
    release(bad=o.service("bad", port=0))
    assert "rolled back" in app.cli("sync", status=1)

    release()
    app.cli("sync")

    assert password(app) == first


def test_a_renamed_chart_says_how_to_pin_its_release_name_and_is_not_installed_twice(cli, app):
    app.repo.commit(chart("old", {"service": SERVICE, "db": PASSWORD}))
    app.cli("sync")
    first, pin = password(app), "add `helm: {releaseName: repo-old}` to new/fleet.yaml"

    app.repo.move("old", "new")
    assert pin in cli("plan", app.repo.path, "--base", "HEAD~1").stdout
    app.run()
    assert pin in cli("status").stdout and pin in cli("explain", "repo-new").stdout
    app.daemon.stop()

    lose_ledger(app)
    assert pin in app.cli("sync")
    assert alive(app.server, "Service", app.namespace).keys() == {"repo-old"} and password(app) == first

    app.repo.commit({"new/fleet.yaml": {"helm": {"releaseName": "repo-old"}}})
    assert states(cli("sync", *app.source, "-o", "json")) == {"repo-new": ("Ready", "")}
    assert password(app) == first


def test_a_release_name_that_no_ledger_or_mark_has_any_more_is_asked_for(app):
    app.repo.commit(chart("db", {"service": SERVICE}, fleet={"helm": {"releaseName": "former"}}))
    app.cli("sync")
    lose_ledger(app)

    app.repo.commit({"db/fleet.yaml": "{}"})

    assert "set helm.releaseName" in app.cli("sync", status=1)
    assert alive(app.server, "Service", app.namespace).keys() == {"former"}


URL = PASSWORD.replace("{{ randAlphaNum 16 | quote }}", "'pg://{{ randAlphaNum 16 }}@{{ .Values.v }}/'")


def with_value(templates, v, **helm):
    return chart("db", templates, fleet={"helm": {"values": {"v": v}, **helm}})


@pytest.mark.parametrize("before", ["nothing", "a rollback", "a lost ledger"])
def test_a_value_that_shares_a_field_with_a_password_is_deployed(before, app):
    app.repo.commit(with_value({"db": URL}, "old", atomic=True))
    app.cli("sync")
    first = password(app)
    if before == "a rollback":
        app.repo.commit({"db/templates/bad.yaml": o.service("bad", port=0)})
        app.cli("sync", status=1)
        app.repo.commit({"db/templates/bad.yaml": None})
    if before == "a lost ledger":
        lose_ledger(app)

    app.repo.commit(with_value({"db": URL}, "new", atomic=True))
    app.cli("sync")

    assert password(app).endswith("@new/")
    assert before != "a lost ledger" or password(app) == first.replace("@old/", "@new/")


@pytest.mark.parametrize(
    "derived", ["(genSelfSignedCert .Values.v nil nil 1).Cert", 'htpasswd "a" .Values.v']
)
def test_a_certificate_or_a_hash_follows_the_value_that_it_is_made_from(derived, app):
    templates = {"db": PASSWORD.replace("randAlphaNum 16", derived)}
    app.repo.commit(with_value(templates, "old"))
    app.cli("sync")
    first = password(app)

    app.repo.commit(with_value(templates, "old", takeOwnership=True))
    app.cli("sync")
    assert password(app) == first

    app.repo.commit(with_value(templates, "new"))
    app.cli("sync")
    assert password(app) != first


def test_no_change_around_a_chart_changes_its_password(cli, repo, server, tmp_path):
    fleet = Fleet(server, tmp_path, repo, {"one": {}})
    space = Space(server, fleet.namespaces["one"])
    about = o.config_map("about", release="{{ .Release.Name }}", first="{{ .Release.IsInstall }}")

    def generated(files):
        repo.commit(files)
        fleet.write()
        synced(cli, "--config", fleet.path)
        return space.secret("db")

    first = generated(chart("db", {"db": PASSWORD, "about": about}))
    fleet.repo_spec = {"helmEnableDNS": True}
    assert generated({"README.md": "DNS is on.\n"}) == first
    assert generated({"db/fleet.yaml": {"helm": {"releaseName": "db"}}}) == first
    assert generated({"db/kustomization.yaml": "commonAnnotations: {team: shop}\n"}) == first
    assert space.data("about")["release"] == "db"


def test_a_new_generation_looks_up_again_and_keeps_the_password(app, server, namespace):
    server.create(o.config_map("site", namespace, colour="red"))
    copy = o.config_map("copy", colour=f"{{{{ {finds('ConfigMap', 'site')}.data.colour }}}}")
    app.repo.commit(chart("db", {"db": PASSWORD, "copy": copy}))
    app.cli("sync")
    first = password(app)
    app.patch("ConfigMap", "site", {"data": {"colour": "blue"}})

    app.repo.commit({"db/fleet.yaml": {"forceSyncGeneration": 2}})
    app.cli("sync")

    assert app.get("ConfigMap", "copy", "data") == {"colour": "blue"} and password(app) == first


def test_a_retry_of_an_atomic_install_has_the_password_that_its_volume_knows(app):
    def secret():
        return Space(app.server, app.namespace).secret("db")

    options = {"helm": {"atomic": True, "timeoutSeconds": 3}}
    templates = {"db": PASSWORD, "data": o.pvc("data"), "web": o.deployment("web")}
    app.repo.commit(chart("db", templates, fleet=options))
    running = app.start()
    first = until(secret)
    until(lambda: not secret())
    running.kill()

    app.repo.commit({"db/fleet.yaml": options | {"forceSyncGeneration": 2}})
    app.start()

    assert until(secret) == first


def test_a_lost_ledger_keeps_a_password_in_the_ledgers_own_namespace(cli, repo, fresh_server):
    server = fresh_server()
    source, space = (repo.url, "--kubeconfig", server.kubeconfig), Space(server, "reconciler-system")
    repo.commit(chart("db", {"db": PASSWORD}, fleet={"defaultNamespace": "reconciler-system"}))
    synced(cli, *source)
    first = space.secret("db")
    for name in ledger_secrets(server, "reconciler-system"):
        server.delete("Secret", name, "reconciler-system")

    synced(cli, *source)

    assert first and space.secret("db") == first
