"""Downloads one file that a kustomization names, with no credential but the URL's own."""

import base64

from yarl import URL

from reconciler.api.config import GitRepo
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.render.kustomize.remote import shown
from reconciler.sources.charts.logins import Login
from reconciler.sources.charts.web import Web


async def download(address: str, repo: GitRepo) -> bytes:
    try:
        url = URL(address)
    except ValueError:
        url = URL()
    # Over plain HTTP, a repository could copy a cloud's metadata service into a ConfigMap.
    if url.scheme != "https" or not url.host:
        raise ReconcilerError(f"{shown(address)} is not an https:// URL; use one, or commit the file")
    login = Login(
        username=url.user or "", password=url.password or "", ca=base64.b64decode(repo.spec.ca_bundle)
    )
    web = Web()
    try:
        reply = await web.get(url, login, login.basic)
    finally:
        await web.close()
    if reply.status != 200:
        raise TransientError(f"{shown(address)} answered {reply.status}")
    return reply.body
