import asyncio

import pytest

from reconciler.controllers import bundle


class Renders:
    """Records each render that the BundleController asks for, and holds up those that a test names."""

    def __init__(self):
        self.done = []
        self.held = {}

    def hold(self, name, cluster):
        """Returns the event that lets the render go on."""
        return self.held.setdefault((f"shop-{name}", cluster), asyncio.Event())


@pytest.fixture
def renders(monkeypatch):
    found = Renders()
    resolve = bundle.resolve

    async def watched(revision, variant, old, resolver):
        key = variant.bundle.name, resolver.cluster.name
        if key in found.held:
            await found.held[key].wait()
        found.done.append(key)
        return await resolve(revision, variant, old, resolver)

    monkeypatch.setattr(bundle, "resolve", watched)
    return found
