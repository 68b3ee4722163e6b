"""An admission webhook on loopback, for one namespace."""

import base64
import contextlib
import json

from tests.support import objects as o
from tests.support.chart_servers import AUTHORITY, ChartServer, _Handler
from tests.support.wait import until


class _Reviewer(_Handler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        response = {"uid": request["uid"], "allowed": True}
        if isinstance(verdict := self.server.judge(request["object"]), str):
            response |= {"allowed": False, "status": {"message": verdict}}
        elif verdict:
            response |= {
                "patchType": "JSONPatch",
                "patch": base64.b64encode(json.dumps(verdict).encode()).decode(),
            }
        body = json.dumps(review | {"response": response}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextlib.contextmanager
def webhook(server, namespace, folder, example, judge):
    """`judge(object)` returns a JSON Patch, or the words of a refusal. It sees objects of `example`'s kind."""
    with ChartServer(folder) as listener:
        seen = []
        listener.RequestHandlerClass, listener.judge = _Reviewer, lambda obj: seen.append(obj) or judge(obj)
        collection = server.path(example["kind"], None, namespace)
        rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"]}
        hook = {
            "name": "test.example.com",
            "clientConfig": {
                "url": listener.url,
                "caBundle": base64.b64encode(AUTHORITY.certificate).decode(),
            },
            "rules": [rule | {"resources": [collection.rpartition("/")[2]]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        kind = "MutatingWebhookConfiguration"
        server.create(o.manifest("admissionregistration.k8s.io/v1", kind, namespace, webhooks=[hook]))
        try:
            probe = ("create", "--dry-run=server", "-n", namespace, "-f", "-")
            until(lambda: [server.kubectl(*probe, input=json.dumps(example), check=False)] and seen)
            yield
        finally:
            server.delete(kind, namespace)
