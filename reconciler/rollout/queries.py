"""Asks Prometheus whether a partition's query holds."""

import math
from collections.abc import Mapping

import aiohttp
import orjson
from yarl import URL

from reconciler.api.config import Prometheus, SecretData
from reconciler.api.data import Json, dig
from reconciler.api.errors import ReconcilerError
from reconciler.runtime import http

_TIMEOUT = aiohttp.ClientTimeout(total=10)
_MOST_BYTES = 4 * 1024 * 1024
_MOST_QUOTED = 300


async def query_objection(query: str, server: Prometheus | None, secrets: Mapping[str, SecretData]) -> str:
    """Returns why the query does not hold, or "" if it does.

    It holds only if the answer is complete, and its samples are all finite and not 0. Any doubt is an
    objection.
    """
    if server is None:
        return "the GitRepo names no Prometheus; set spec.prometheus.url"
    if server.secret_name and server.secret_name not in secrets:
        return f"there is no Secret {server.secret_name} for Prometheus; declare it"
    stored = secrets.get(server.secret_name, {})
    secret = {key: value.decode(errors="replace").strip() for key, value in stored.items()}
    headers = {}
    if "token" in secret:
        headers["Authorization"] = f"Bearer {secret['token']}"
    elif "username" in secret:
        headers["Authorization"] = aiohttp.encode_basic_auth(secret["username"], secret.get("password", ""))
    url = f"{server.url.rstrip('/')}/api/v1/query"
    form = {"query": query}
    try:
        async with (
            http.Session() as session,
            session.request("POST", URL(url), data=form, headers=headers, timeout=_TIMEOUT) as response,
        ):
            if response.status not in (200, 400, 422):
                return f"Prometheus answered {response.status}"
            return _judge(response.status, orjson.loads(await http.read_at_most(response, _MOST_BYTES)))
    except ReconcilerError as error:
        return str(error)
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        return f"Prometheus gave no usable answer ({type(error).__name__})"


def _judge(status: int, answer: Json) -> str:
    if status != 200 or dig(answer, "status") != "success" or answer.get("error"):
        return f"Prometheus refused it: {str(dig(answer, 'error'))[:_MOST_QUOTED]}"
    # Prometheus, Thanos and Mimir report a store that failed as a warning. VictoriaMetrics has a flag.
    if warnings := answer.get("warnings"):
        return f"its answer may be incomplete: {str(warnings[0])[:_MOST_QUOTED]}"
    if answer.get("isPartial"):
        return "its answer is partial"
    kind = answer["data"]["resultType"]
    result = answer["data"]["result"]
    if kind not in ("vector", "scalar"):
        return f"it gives a {kind}, not an instant vector"
    if not result:
        return "it gives no sample"
    if kind == "vector" and any("histogram" in sample for sample in result):
        return "it gives a histogram, not a number"
    points = [sample["value"] for sample in result] if kind == "vector" else [result]
    values = [float(value) for _, value in points]
    if any(value == 0 or math.isnan(value) for value in values):
        return "it gives 0 or NaN"
    if any(map(math.isinf, values)):
        return "it gives infinity, as a division by zero does"
    return ""
