"""A small aggregated API on loopback, registered behind a real API server as metrics-server or Calico's is."""

import contextlib
import json
import ssl
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from reconciler.api.data import clone, dig
from reconciler.sandbox.client import DISCOVERY, ApiError
from tests.support import objects as o
from tests.support.wait import until

KIND = "Note"
_DISCOVERY = {"Accept": DISCOVERY}
_SECTIONS = (("data",), ("metadata", "labels"), ("metadata", "annotations"))


@contextlib.contextmanager
def aggregated_api(server, *, resource_version="checked"):
    """Yields an `AggregatedApi` once `server` reports it as working, and unregisters it afterwards.

    `resource_version` says how an apply treats that field:

    - "checked": as kube-apiserver does. It must match an object that exists, and a creation drops it.
    - "refused": as Calico does. It must match an object that exists, and a creation fails with 500.
    - "required to exist": it must match an object that exists, and a creation fails with 409.
    - "ignored": it has no effect.
    """
    api = AggregatedApi(server, resource_version)
    with contextlib.ExitStack() as stack:
        stack.callback(api.close)
        api.register()
        stack.callback(api.unregister)
        api.recover()
        yield api


class AggregatedApi:
    """Serves the namespaced kind Note, which has `data` like a ConfigMap, in a group of its own.

    It has get, list, watch, delete and server-side apply. Lists and watches take `labelSelector=KEY`.
    """

    def __init__(self, server, resource_version):
        self._server = server
        self.group = f"mock-{uuid.uuid4().hex[:8]}.example.com"
        self.api_version = f"{self.group}/v1"
        self.kind = f"{KIND}.{self.group}"  # As `server.get` takes it.
        self.failing = False
        self.before_apply = None  # If set, it is called once, just before the next apply is handled.
        self.notes = _Notes(resource_version)
        self._name = f"v1.{self.group}"
        self._service = self.group.partition(".")[0]
        self._listener = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._listener.api = self
        # The API server checks the certificate against the Service's name, which the test authority does
        # not issue, so the APIService skips that check.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(server.folder / "server.crt", server.folder / "server.key")
        self._listener.socket = tls.wrap_socket(self._listener.socket, server_side=True)
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()

    def note(self, name, namespace=None, *, labels=None, annotations=None, **data):
        return o.manifest(
            self.api_version, KIND, name, namespace, labels=labels, annotations=annotations, data=data
        )

    def fail(self):
        """Answers 503 from now on. Returns once the API server reports the API as failing."""
        self._set_failing(True)

    def recover(self):
        """Returns once the API server reports the API as working. Its objects are as they were."""
        self._set_failing(False)

    def register(self):
        address = {"type": "ExternalName", "externalName": "localhost"}
        self._server.create(o.manifest("v1", "Service", self._service, "default", spec=address))
        spec = {
            "group": self.group,
            "version": "v1",
            "groupPriorityMinimum": 100,
            "versionPriority": 1,
            "insecureSkipTLSVerify": True,
            "service": {"namespace": "default", "name": self._service, "port": self._listener.server_port},
        }
        self._server.create(o.manifest("apiregistration.k8s.io/v1", "APIService", self._name, spec=spec))

    def unregister(self):
        self._server.delete("APIService", self._name)
        self._server.delete("Service", self._service, "default")
        until(lambda: self._freshness() is None)

    def close(self):
        self._end_watches()
        self._listener.shutdown()
        self._listener.server_close()

    def _end_watches(self):
        with self.notes.changed:
            self.failing = True
            self.notes.changed.notify_all()

    def _set_failing(self, failing):
        if failing:
            self._end_watches()
        self.failing = failing
        expected = ("Stale", "False") if failing else ("Current", "True")

        def reported():
            service = self._server.get("APIService", self._name)
            conditions = dig(service, "status", "conditions") or [{}]
            if (self._freshness(), conditions[0].get("status")) == expected:
                return failing or self._is_proxied()
            # Left alone, the API server looks only about once a minute. An edit makes it look now.
            priority = service["spec"]["versionPriority"] % 900 + 1
            self._server.patch("APIService", self._name, None, {"spec": {"versionPriority": priority}})
            return False

        until(reported, timeout=90, describe=lambda: self._server.get("APIService", self._name))

    def _is_proxied(self):
        try:
            return self._server.request("GET", f"/apis/{self.api_version}")
        except ApiError:
            return False

    def _freshness(self):
        for group in self._server.request("GET", "/apis", headers=_DISCOVERY)["items"]:
            if group["metadata"]["name"] == self.group:
                return group["versions"][0]["freshness"]
        return None


class _Refusal(Exception):
    def __init__(self, code, reason, message):
        self.status = {"apiVersion": "v1", "kind": "Status", "status": "Failure"}
        self.status |= {"code": code, "reason": reason, "message": message}


class _Notes:
    """The stored objects, by namespace and name. Callers hold `changed`."""

    def __init__(self, resource_version):
        self._resource_version = resource_version
        self.changed = threading.Condition()
        self.objects = {}
        self.history = []  # Pairs of an object before and after a change. The first has version 2.

    @property
    def version(self):
        return len(self.history) + 1

    def get(self, key):
        if key not in self.objects:
            raise _Refusal(404, "NotFound", f'notes "{key[1]}" not found')
        return self.objects[key]

    def delete(self, key):
        old = self.get(key)
        del self.objects[key]
        self._record(old, None)
        return old

    def apply(self, key, body, manager, *, force, dry_run):
        """Returns the HTTP status and the object."""
        old = self.objects.get(key)
        self._check_version(old, body["metadata"].get("resourceVersion"))
        values = _values(old)
        owners = _owners(old)
        applied = _values(body)
        changed = {path for path, value in applied.items() if values.get(path, value) != value}
        released = owners.pop(manager, set()) - applied.keys()
        if not force and any(paths & changed for paths in owners.values()):
            raise _Refusal(409, "Conflict", "Apply failed with conflicts")
        owners = {name: paths - changed for name, paths in owners.items()} | {manager: set(applied)}
        for path in released.difference(*owners.values()):
            del values[path]

        metadata = {"namespace": key[0], "name": key[1], "uid": str(uuid.uuid4())}
        if old:
            metadata |= {name: old["metadata"][name] for name in ("uid", "resourceVersion")}
        new = _assemble(body["apiVersion"], metadata, values | applied, owners)
        if new != old and not dry_run:
            new["metadata"]["resourceVersion"] = str(self.version + 1)
            self.objects[key] = new
            self._record(old, new)
        return (200 if old else 201), new

    def _check_version(self, old, version):
        if not version or self._resource_version == "ignored":
            return
        if old is None and self._resource_version == "refused":
            problem = "field must not be set for a Create request"
            raise _Refusal(500, "", f"error with field Metadata.ResourceVersion = '{version}' ({problem})")
        if old is None and self._resource_version == "checked":
            return
        if version != dig(old, "metadata", "resourceVersion"):
            raise _Refusal(409, "Conflict", "the object has been modified")

    def _record(self, old, new):
        self.history.append((old, new))
        self.changed.notify_all()


def _values(obj):
    """Each value that an apply can set, by its path."""
    return {(*path, key): value for path in _SECTIONS for key, value in (dig(obj, *path) or {}).items()}


def _owners(obj):
    """The paths that each manager owns."""
    owners = {}
    for entry in dig(obj, "metadata", "managedFields") or []:
        owners[entry["manager"]] = {
            (*path, step.removeprefix("f:"))
            for path in _SECTIONS
            for step in dig(entry["fieldsV1"], *(f"f:{name}" for name in path)) or {}
        }
    return owners


def _assemble(api_version, metadata, values, owners):
    obj = {"apiVersion": api_version, "kind": KIND, "metadata": metadata | {"managedFields": []}}
    for path, value in values.items():
        _put(obj, path, value)
    for manager, paths in sorted(owners.items()):
        owned = {}
        for path in paths:
            _put(owned, [f"f:{step}" for step in path], {})
        if owned:
            entry = {"manager": manager, "operation": "Apply", "apiVersion": api_version}
            obj["metadata"]["managedFields"].append(entry | {"fieldsType": "FieldsV1", "fieldsV1": owned})
    return obj


def _put(node, path, value):
    for step in path[:-1]:
        node = node.setdefault(step, {})
    node[path[-1]] = value


class _Handler(BaseHTTPRequestHandler):
    def _handle(self):
        self.api = self.server.api
        address = urlsplit(self.path)
        self.query = dict(parse_qsl(address.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        try:
            if self.api.failing:
                raise _Refusal(503, "ServiceUnavailable", "the mock is failing")
            self._route(address.path)
        except _Refusal as refusal:
            self._answer(refusal.status["code"], refusal.status)

    do_GET = do_PATCH = do_DELETE = _handle

    def _route(self, path):
        match path.removeprefix(f"/apis/{self.api.api_version}").split("/"):
            case [""]:
                self._describe()
            case ["", "notes"]:
                self._collection(None)
            case ["", "namespaces", namespace, "notes"]:
                self._collection(namespace)
            case ["", "namespaces", namespace, "notes", name]:
                self._answer(*self._object((namespace, name)))
            case _:
                raise _Refusal(404, "NotFound", "the server could not find the requested resource")

    def _describe(self):
        notes = {"name": "notes", "singularName": "note", "namespaced": True, "kind": KIND}
        notes["verbs"] = ["delete", "get", "list", "patch", "watch"]
        listing = {"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": self.api.api_version}
        self._answer(200, listing | {"resources": [notes]})

    def _object(self, key):
        notes = self.api.notes
        if self.command == "PATCH" and (callback := self.api.before_apply):
            self.api.before_apply = None
            callback()
        with notes.changed:
            if self.command == "GET":
                return 200, notes.get(key)
            if self.command == "DELETE":
                return 200, notes.delete(key)
            if "apply-patch" not in self.headers["Content-Type"]:
                raise _Refusal(415, "UnsupportedMediaType", "the mock takes only server-side applies")
            options = {"force": self.query.get("force") == "true", "dry_run": "dryRun" in self.query}
            return notes.apply(key, json.loads(self.body), self.query["fieldManager"], **options)

    def _collection(self, namespace):
        if self.query.get("watch") == "true":
            with contextlib.suppress(OSError):
                self._watch(namespace)
            return
        notes = self.api.notes
        with notes.changed:
            items = [obj for obj in notes.objects.values() if self._selects(obj, namespace)]
            metadata = {"resourceVersion": str(notes.version)}
        listing = {"apiVersion": self.api.api_version, "kind": f"{KIND}List", "metadata": metadata}
        self._answer(200, listing | {"items": items})

    def _watch(self, namespace):
        notes = self.api.notes
        version = int(self.query.get("resourceVersion") or 1)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        while True:
            with notes.changed:
                while notes.version <= version and not self.api.failing:
                    notes.changed.wait()
                if self.api.failing:
                    return
                old, new = notes.history[version - 1]
            version += 1
            if self._selects(new, namespace):
                event = {"type": "MODIFIED" if self._selects(old, namespace) else "ADDED", "object": new}
            elif self._selects(old, namespace):
                event = {"type": "DELETED", "object": clone(old)}
                event["object"]["metadata"]["resourceVersion"] = str(version)
            else:
                continue
            self.wfile.write(json.dumps(event).encode() + b"\n")

    def _selects(self, obj, namespace):
        if obj is None or namespace not in (None, obj["metadata"]["namespace"]):
            return False
        label = self.query.get("labelSelector")
        return not label or label in obj["metadata"].get("labels", {})

    def _answer(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
