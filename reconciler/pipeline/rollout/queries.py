"""Asks Prometheus whether a partition's query holds."""

import math
from collections.abc import Mapping

import aiohttp
import orjson

from reconciler.model.config import Prometheus, SecretData
from reconciler.model.data import Json, dig

_TIMEOUT = aiohttp.ClientTimeout(total=10)
_MOST_BYTES = 4 * 1024 * 1024


async def objection(query: str, server: Prometheus | None, secrets: Mapping[str, SecretData]) -> str:
    """Empty if the query gives at least one sample, and none of 0 or NaN. Doubt is an objection."""
    if server is None:
        return "the GitRepo names no Prometheus; set spec.prometheus.url"
    secret = {
        key: value.decode(errors="replace").strip()
        for key, value in secrets.get(server.secret_name, {}).items()
    }
    headers = {}
    if "token" in secret:
        headers["Authorization"] = f"Bearer {secret['token']}"
    elif "username" in secret:
        headers["Authorization"] = aiohttp.encode_basic_auth(secret["username"], secret.get("password", ""))
    url = f"{server.url.rstrip('/')}/api/v1/query"
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, trust_env=True) as session,
            session.post(url, data={"query": query}, headers=headers, allow_redirects=False) as response,
        ):
            body = bytearray()
            while len(body) < _MOST_BYTES and (chunk := await response.content.readany()):
                body += chunk
            if response.status not in (200, 400, 422):
                return f"Prometheus answered {response.status}"
            return _judge(orjson.loads(body))
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        return f"Prometheus gave no usable answer ({type(error).__name__})"


def _judge(answer: Json) -> str:
    if dig(answer, "status") != "success":
        return f"Prometheus refused it: {str(dig(answer, 'error'))[:300]}"
    kind, result = answer["data"]["resultType"], answer["data"]["result"]
    if kind not in ("vector", "scalar"):
        return f"it gives a {kind}, not an instant vector"
    values = [float(sample["value"][1]) for sample in result] if kind == "vector" else [float(result[1])]
    if not values:
        return "it gives no sample"
    return "it gives 0 or NaN" if any(value == 0 or math.isnan(value) for value in values) else ""
