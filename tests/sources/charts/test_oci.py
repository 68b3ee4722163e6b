import hashlib
import json

import pytest

from reconciler.api.errors import TransientError
from tests.support.chart_servers import BASIC, chart_files, oci_registry, signed_in, tarball, under


def test_private_registry(runner, tmp_path):
    with oci_registry(tmp_path, private=True) as registry:
        digests = {version: registry.publish(version) for version in ("1.0.0", "1.1.0+build.5", "2.0.0")}
        given, url = signed_in(registry.url), f"{registry.url}/app"
        cases = [
            ({"repo": url}, "2.0.0"),
            ({"repo": url, "version": "^1"}, "1.1.0+build.5"),
            ({"chart": url, "version": "1.1.0+build.5"}, "1.1.0+build.5"),
            ({"repo": registry.url, "chart": "app", "version": "1.0.0"}, "1.0.0"),
            ({"repo": f"{url}:1.0.0"}, "1.0.0"),
            ({"repo": f"{url}@{digests['1.0.0']}"}, "1.0.0"),
        ]
        for helm, version in cases:
            assert runner.versions(helm=helm, given=given) == {"app": version}
        with pytest.raises(TransientError, match="answered 401"):
            runner.load(helm={"repo": url, "version": "1.0.0"})
        with pytest.raises(TransientError, match="no tag matches version 3"):
            runner.load(helm={"repo": url, "version": "3"}, given=given)
    assert runner.versions(helm={"repo": f"{url}:1.0.0"}, given=given) == {"app": "1.0.0"}


def test_dependency_from_a_plain_registry_on_loopback(runner, tmp_path):
    with oci_registry(tmp_path, private=False) as registry:
        registry.publish("1.4.0", "db")
        files = chart_files(dependencies=[{"name": "db", "version": "1.x", "repository": registry.url}])
        assert runner.versions(files) == {"app": "1.0.0", "db": "1.4.0"}


def test_token_service_gets_the_password_only_if_the_pattern_names_it(runner, serve):
    registry, tokens = serve(), serve(private=True)
    archive = tarball(under("app", chart_files(version="1.1.0")))
    digest = f"sha256:{hashlib.sha256(archive).hexdigest()}"
    layer = {"mediaType": "application/vnd.cncf.helm.chart.content.v1.tar+gzip", "digest": digest}
    challenge = {"WWW-Authenticate": f'Bearer realm="{tokens.url}/token",service="hub"'}

    def guarded(page):
        return lambda r: page(r) if r.headers["Authorization"] == "Bearer pass" else (401, challenge, b"")

    def tags(request):
        if "last" in request.path:
            return 200, {}, b'{"tags": ["1.1.0"]}'
        return 200, {"Link": '</v2/app/tags/list?last=1.0.0>; rel="next"'}, b'{"tags": ["1.0.0", "latest"]}'

    tokens.pages["/token"] = b'{"token": "pass"}'
    registry.pages = {
        "/v2/app/tags/list": guarded(tags),
        "/v2/app/manifests/1.1.0": guarded(lambda _: (200, {}, json.dumps({"layers": [layer]}).encode())),
        f"/v2/app/blobs/{digest}": guarded(lambda _: (200, {}, archive)),
    }
    url = registry.url.replace("https", "oci") + "/app"

    with pytest.raises(TransientError, match=f"helmRepoURLRegex .* {tokens.url}/token"):
        runner.load(helm={"repo": url}, given=signed_in(url))
    assert runner.versions(helm={"repo": url}, given=signed_in(f"{url}|{tokens.url}/")) == {"app": "1.1.0"}
    assert [authorization for _, authorization in tokens.requests] == [None, BASIC]
    assert tokens.requests[1][0] == "/token?service=hub&scope=repository:app:pull"
