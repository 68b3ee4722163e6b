"""An `auth-provider` whose issuer accepts each refresh token once. Its ID tokens are a service account's."""

import asyncio
import base64
import json
import uuid
from urllib.parse import parse_qsl

import pytest
import yaml

from reconciler.api.errors import UsageError
from reconciler.kube.credentials import Credentials
from reconciler.kube.kubeconfig import Address
from tests.support import objects as o
from tests.support.git_servers import HttpServer, basic

EXPIRED = "e30." + base64.urlsafe_b64encode(b'{"exp":1}').decode().rstrip("=") + ".x"


class Issuer(HttpServer):
    def __init__(self, folder, id_token):
        super().__init__(folder, tls=True)
        self.id_token = id_token
        self.refresh_token = f"refresh-{uuid.uuid4()}"
        self.refreshes = 0
        self.login_in_form = False

    def answer(self, request):
        if request.path == "/.well-known/openid-configuration":
            return self._json(200, {"token_endpoint": f"{self.origin}/token"})
        form = dict(parse_qsl(request.body.decode()))
        in_form = (form.get("client_id"), form.get("client_secret")) == ("kube", "s3cr3t")
        if not (
            in_form if self.login_in_form else request.headers["Authorization"] == basic("kube", "s3cr3t")
        ):
            return self._json(401, {"error": "invalid_client"})
        if form["refresh_token"] != self.refresh_token:
            return self._json(400, {"error": "invalid_grant", "error_description": form["refresh_token"]})
        self.refreshes += 1
        self.refresh_token = f"refresh-{uuid.uuid4()}"
        tokens = {"access_token": "unused", "id_token": self.id_token, "refresh_token": self.refresh_token}
        return self._json(200, tokens)

    def _json(self, status, body):
        return status, {"Content-Type": "application/json"}, json.dumps(body).encode()

    def user(self):
        config = {
            "idp-issuer-url": self.origin,
            "idp-certificate-authority-data": base64.b64encode(self.ca).decode(),
            "client-id": "kube",
            "client-secret": "s3cr3t",
            "id-token": EXPIRED,
            "refresh-token": self.refresh_token,
        }
        return {"auth-provider": {"name": "oidc", "config": config}}


@pytest.fixture
def issuer(server, namespace, tmp_path):
    server.create(o.service_account("ann", namespace))
    with Issuer(
        tmp_path, server.kubectl("create", "token", "ann", "--namespace", namespace).strip()
    ) as running:
        yield running


def stored(path):
    return yaml.safe_load(path.read_text())["users"][0]["user"]["auth-provider"]["config"]


def expire(kubeconfig, issuer):
    kubeconfig.path.write_text(kubeconfig.path.read_text().replace(issuer.id_token, EXPIRED))


@pytest.mark.parametrize("login_in_form", [False, True])
def test_kubectl_and_we_can_refresh_in_turn(login_in_form, server, issuer, kubeconfig):
    issuer.login_in_form = login_in_form
    kubeconfig.write(server, issuer.user())
    for number, log_in in enumerate([kubeconfig.by_us, kubeconfig.by_kubectl, kubeconfig.by_us], start=1):
        assert log_in().endswith(":ann")
        assert kubeconfig.by_us().endswith(":ann")
        assert issuer.refreshes == number
        assert stored(kubeconfig.path)["refresh-token"] == issuer.refresh_token
        expire(kubeconfig, issuer)


def test_only_the_tokens_change_and_only_in_the_file_that_has_the_user(server, issuer, kubeconfig, tmp_path):
    kubeconfig.write(server, issuer.user())
    config = json.loads(kubeconfig.path.read_text())
    users = {"users": [*config.pop("users"), {"name": "other", "user": {"tokenFile": "relative"}}]}
    kubeconfig.path.write_text(json.dumps(config))
    real = tmp_path / "real"
    real.write_text(json.dumps(users, indent=200))
    real.chmod(0o640)
    (tmp_path / "link").symlink_to(real)

    asyncio.run(kubeconfig.ask(Credentials(Address(paths=f"{kubeconfig.path}:{tmp_path / 'link'}"))))
    tokens = {"id-token": issuer.id_token, "refresh-token": issuer.refresh_token}
    users["users"][0]["user"]["auth-provider"]["config"].update(tokens)
    assert yaml.safe_load(real.read_text()) == users
    assert real.stat().st_mode & 0o777 == 0o640
    assert kubeconfig.path.read_text() == json.dumps(config)
    assert not list(tmp_path.glob("*.lock"))


def test_clusters_that_hold_one_refresh_token_share_one_refresh(server, issuer, kubeconfig, tmp_path):
    paths = [server.write_kubeconfig(tmp_path / name, user=issuer.user()) for name in "ab"]

    async def main():
        clusters = [Credentials(Address(paths=str(path))) for path in paths * 10]
        return await asyncio.gather(*map(kubeconfig.ask, clusters))

    assert all(name.endswith(":ann") for name in asyncio.run(main()))
    assert issuer.refreshes == 1
    assert [stored(path)["refresh-token"] for path in paths] == [issuer.refresh_token] * 2


@pytest.mark.parametrize("obstacle", ["in a Secret", "config.lock"])
def test_tokens_that_cannot_be_saved_are_kept_in_memory(obstacle, server, issuer, kubeconfig, caplog):
    kubeconfig.write(server, issuer.user())
    before = kubeconfig.path.read_bytes()
    kubeconfig.path.with_name("config.lock").touch()
    address = Address(content=before) if obstacle == "in a Secret" else Address(paths=str(kubeconfig.path))
    valid = issuer.id_token
    issuer.id_token = EXPIRED

    async def main():
        credentials = Credentials(address)
        first = await credentials.login()
        issuer.id_token = valid
        async with asyncio.timeout(20):
            while (await credentials.login()).headers == first.headers:
                await asyncio.sleep(0.1)
        return await kubeconfig.ask(credentials)

    assert asyncio.run(main()).endswith(":ann")
    assert issuer.refreshes == 2
    assert kubeconfig.path.read_bytes() == before
    assert caplog.text.count(obstacle) == 1
    assert "refresh-" not in caplog.text


def test_a_spent_refresh_token_is_named_and_not_quoted(server, issuer, kubeconfig):
    kubeconfig.write(server, issuer.user())
    issuer.refresh_token = "another"
    with pytest.raises(UsageError, match=r"refuses the refresh token .*; log in again") as raised:
        kubeconfig.by_us()
    assert "refresh-" not in str(raised.value)
