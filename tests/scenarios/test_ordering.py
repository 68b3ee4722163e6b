"""`dependsOn` between bundles, and readiness groups within one."""

from tests.support import objects as o
from tests.support.bundles import Space, chart, document, hook, raw, states, until_message
from tests.support.chart_servers import config_map
from tests.support.repo import write_files
from tests.support.wait import until


def group(number):
    return {"reconciler.gitops/readiness-group": str(number)}


def test_bundles_wait_for_names_and_selectors_across_repositories(
    daemon, make_repo, server, namespace, tmp_path
):
    space, platform, shop = Space(server, namespace), make_repo("platform"), make_repo("shop")

    def tier(image):
        return raw("db", o.deployment("db", image=image), labels={"tier": "data"}) | raw(
            "cache", o.deployment("cache"), labels={"tier": "data"}
        )

    def web(colour):
        return raw(
            "web",
            o.config_map("web", colour=colour),
            dependsOn=[{"selector": {"matchLabels": {"tier": "data"}}}],
        )

    on_db = {"name": "platform-db"}
    platform.commit(tier("db:1"))
    shop.commit(
        web("red")
        | raw("named", o.config_map("named"), dependsOn=[on_db])
        | raw("eager", o.config_map("eager"), dependsOn=[on_db | {"acceptedStates": ["NotReady", "Ready"]}])
        | raw("task", hook("task", "post-install"), dependsOn=[on_db])
    )
    repos = [document("GitRepo", each.path.name, repo=each.url) for each in (platform, shop)]
    write_files(tmp_path, {"config.yaml": repos})
    running = daemon("--config", tmp_path / "config.yaml", "--namespace", namespace)

    running.until_state("eager", "Ready")
    for bundle in ("named", "task"):
        until_message(running, bundle, "platform-db, which is NotReady")
    assert (space.names("ConfigMap"), space.names("Job")) == ({"eager"}, set())
    space.make_ready("db")
    space.finish("task")
    running.until_state("named", "Ready")
    until_message(running, "web", "platform-cache, which is NotReady")
    space.make_ready("cache")
    running.until_state("", "Ready")

    # A dependency that falls ill holds back changes, but not repairs.
    running.until_state("platform-db", "NotReady", platform.commit(tier("db:2")))
    server.delete("ConfigMap", "named", namespace)
    shop.commit(web("blue"))
    until_message(running, "web", "platform-db, which is NotReady")
    until(lambda: space.get("ConfigMap", "named"))
    assert space.data("web") == {"colour": "red"}
    space.make_ready("db")
    until(lambda: space.data("web") == {"colour": "blue"})


def test_sync_follows_a_chain_and_gives_up_on_hopeless_waits(cli, repo, server, namespace):
    needs = {
        "a": "b",
        "b": "c",
        "egg": "hen",
        "hen": "egg",
        "chick": "hen",
        "lost": "none",
        "late": "bad",
        "later": "unread",
    }
    files = raw("c", o.config_map("c")) | raw("bad", o.service("bad", port=0))
    files |= {"unread/fleet.yaml": "{}", "unread/broken.yaml": "a: ["}
    for name, needed in needs.items():
        files |= raw(name, o.config_map(name), dependsOn=[{"name": f"repo-{needed}"}])
    repo.commit(files)

    mark = server.audit_mark()
    done = cli("sync", repo.url, "--namespace", namespace, "--timeout", "60s", "-o", "json")

    assert done.returncode == 1 and "time ran out" not in done.stderr
    assert [write.name for write in server.writes(mark) if write.resource == "configmaps"] == ["c", "b", "a"]
    found = states(done)
    assert found["repo-egg"] == (
        "ErrApplied",
        "dependsOn forms a cycle: repo-egg -> repo-hen -> repo-egg; remove one link",
    )
    assert "there is none on this cluster" in found["repo-lost"][1]
    for name in ("chick", "late", "later"):
        assert found[f"repo-{name}"] == (
            "WaitApplied",
            f"it depends on bundle repo-{needs[name]}, which is ErrApplied",
        )


def test_a_claim_that_waits_for_its_first_consumer_holds_nothing_up(daemon, repo, server, namespace):
    space = Space(server, namespace)

    def claim(name, mode):
        storage = o.manifest(
            "storage.k8s.io/v1", "StorageClass", f"{namespace}-{name}", provisioner="example.com/disk"
        )
        server.create(storage | {"volumeBindingMode": mode})
        pvc = o.pvc(name, annotations=group(1))
        pvc["spec"]["storageClassName"] = f"{namespace}-{name}"
        return pvc

    repo.commit(
        raw("lazy", claim("lazy", "WaitForFirstConsumer"), o.config_map("after-lazy", annotations=group(2)))
        | raw("eager", claim("eager", "Immediate"), o.config_map("after-eager", annotations=group(2)))
        | raw("user", o.config_map("user"), dependsOn=[{"name": "repo-lazy"}])
    )
    running = daemon(repo.url, "--namespace", namespace)

    running.until_state("user", "Ready")
    until_message(running, "eager", "to be ready, for its readiness group")
    assert space.names("ConfigMap") == {"after-lazy", "user"}
    space.set_status("PersistentVolumeClaim", "eager", phase="Bound")
    running.until_state("", "Ready")

    chosen = {"metadata": {"annotations": {"volume.kubernetes.io/selected-node": "node-1"}}}
    server.patch("PersistentVolumeClaim", "lazy", namespace, chosen)
    running.until_state("lazy", "NotReady")


def test_a_chart_sees_the_apis_and_objects_that_its_dependency_brings(cli, repo, server, namespace):
    space, api = Space(server, namespace), f"{namespace}.example"
    served = f'.Capabilities.APIVersions.Has "{api}/v1"'
    templates = {
        "asks": config_map(f"seen: '{{{{ {served} }}}}'", "asks"),
        "insists": f"{{{{ if not ({served}) }}}}{{{{ fail `no CRDs` }}}}{{{{ end }}}}\n"
        + config_map("seen: 'true'", "insists"),
        "looks": config_map(
            "seen: '{{ not (empty (lookup `v1` `ConfigMap` .Release.Namespace `base`)) }}'", "looks"
        ),
        "plain": config_map("seen: '{{ .Release.IsInstall }}'", "plain"),
    }
    files = raw("base", o.crd("Gadget", api), o.config_map("base", namespace))
    for name, template in templates.items():
        fleet = {"defaultNamespace": namespace, "dependsOn": [{"name": "repo-base"}]}
        files |= chart(name, {"map": template}, fleet=fleet, name=name)
    repo.commit(files)

    mark = server.audit_mark()
    assert cli("sync", repo.url, "--timeout", "60s").returncode == 0
    assert {name: space.data(name) for name in templates} == {name: {"seen": "true"} for name in templates}
    written = [write.name for write in server.writes(mark) if write.resource == "configmaps"]
    assert sorted(written) == sorted(["base", *templates])
