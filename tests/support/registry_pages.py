"""An OCI registry as pages of a ChartServer, for tests that count its requests or make it fail."""

import hashlib
import json

from tests.support.chart_servers import chart_files, tarball, under

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
CHART = "application/vnd.cncf.helm.config.v1+json", "application/vnd.cncf.helm.chart.content.v1.tar+gzip"
IMAGE = "application/vnd.oci.image.config.v1+json", "application/vnd.oci.image.layer.v1.tar+gzip"


def described(media_type, data):
    return {
        "mediaType": media_type,
        "digest": f"sha256:{hashlib.sha256(data).hexdigest()}",
        "size": len(data),
    }


class RegistryPages:
    """Holds the repository `app`. `pulls` lists each GET of a manifest or a blob."""

    def __init__(self, server):
        self.server = server
        self.url = "oci://" + server.url.partition("://")[2] + "/app"
        self.tags = set()
        self.pulls = []
        self.tells_digests = True
        server.pages["/v2/app/tags/list"] = lambda _: (
            200,
            {},
            json.dumps({"tags": sorted(self.tags)}).encode(),
        )

    def publish(self, version, tag=None, *, image=False, in_index=False):
        archive = tarball(under("app", chart_files(version=version)))
        config = json.dumps({"apiVersion": "v2", "name": "app", "version": version}).encode()
        config_type, layer_type = IMAGE if image else CHART
        parts = {
            "config": self._add("blobs", config_type, config),
            "layers": [self._add("blobs", layer_type, archive)],
        }
        if in_index:
            parts = {"manifests": [self._manifest(MANIFEST, parts)]}
        top = self._manifest(INDEX if in_index else MANIFEST, parts)
        tag = tag or version.replace("+", "_")
        self.tags.add(tag)
        self.server.pages[f"/v2/app/manifests/{tag}"] = self.server.pages[
            f"/v2/app/manifests/{top['digest']}"
        ]

    def _manifest(self, media_type, parts):
        data = json.dumps({"schemaVersion": 2, "mediaType": media_type, **parts}).encode()
        return self._add("manifests", media_type, data)

    def _add(self, kind, media_type, data):
        descriptor = described(media_type, data)

        def page(request):
            if request.command == "GET":
                self.pulls.append(request.path.removeprefix("/v2/app/").partition("/sha256")[0])
            digest = {"Docker-Content-Digest": descriptor["digest"]} if self.tells_digests else {}
            return 200, {"Content-Type": media_type} | digest, data

        self.server.pages[f"/v2/app/{kind}/{descriptor['digest']}"] = page
        return descriptor
