"""Which APIs kube-apiserver serves itself, and which it passes on to an aggregated server."""

import asyncio

from reconciler.api.data import dig
from reconciler.api.kinds import BUILT_IN_GROUPS
from reconciler.kube.client import Client
from reconciler.kube.errors import ApiError

_API_SERVICES = "/apis/apiregistration.k8s.io/v1/apiservices"


class ApiServices:
    """Reads the APIService of each API version once. Discovery does not say who serves an API."""

    def __init__(self, client: Client, *, readable: bool) -> None:
        self._client = client
        self._readable = readable
        self._lock = asyncio.Lock()
        self._local: dict[str, bool] = {}

    async def is_local(self, api_version: str) -> bool:
        """Whether the API is known to be built in or to come from a CRD."""
        group, _, version = api_version.rpartition("/")
        if group in BUILT_IN_GROUPS:
            return True
        async with self._lock:
            if self._readable and api_version not in self._local:
                await self._read(api_version, f"{_API_SERVICES}/{version}.{group}")
        return self._local.get(api_version, False)

    async def _read(self, api_version: str, path: str) -> None:
        try:
            api_service = await self._client.get(path)
        except ApiError as error:
            if error.status != 403:
                raise
            self._local[api_version] = False
            return
        if api_service:  # A new CRD gets its APIService a moment after it is served.
            self._local[api_version] = dig(api_service, "spec", "service") is None
