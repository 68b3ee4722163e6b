"""Generates a repository with one bundle, and the same chart and values as a user of helm would have them.

A seed fixes the shape: the charts, their dependencies and their `.helmignore`. Each edition of a seed has other
values, data and templates, so that one is an upgrade of another. Every chart prints all that it can see.
"""

import json
import posixpath
from random import Random

from tests.parity.values import TAGS, Scope, as_yaml, indented, random_values, values_file
from tests.support import objects as o
from tests.support.chart_servers import tarball, under

RELEASE = "shop"

# An alias may put one chart in several places, so names come from its path.
HELPERS = """\
{{- define "name" }}{{ .Chart.Name }}-{{ sha256sum .Template.BasePath | trunc 6 }}{{ end }}
{{- define "owner" }}%s{{ end }}
{{- define "revision" }}{{ .Revision }}{{ end }}
"""
FACTS = """\
values: {{ toJson .Values | quote }}
printed: {{ toString .Values | quote }}
chart: {{ list .Chart.Name .Chart.Version .Chart.IsRoot .Template.Name (keys .Subcharts | sortAlpha) | quote }}
release: {{ list .Release.Name .Release.Service .Release.IsInstall .Release.IsUpgrade | quote }}
owner: {{ include "owner" . | quote }}
nothing: {{ if .Values.b }}something{{ end }}
"""
MORE_FACTS = [
    "files: {{ range $name, $_ := .Files.Glob `**` }}{{ $name }},{{ end }}.\n",
    "conf: {{ (.Files.Glob `conf/**`).AsConfig | quote }}\n",
    "hidden: {{ list (.Files.Get `.env`) (.Files.Lines `.helmignore`) | toJson | quote }}\n",
    "binary: {{ .Files.Get `conf/logo.bin` | b64enc | quote }}\n",
    "text: {{ tpl (toString .Values.text) . | quote }}\n",
    "filled: {{ tpl (.Files.Get `conf/filled.txt`) . | quote }}\n",
    "namespace: {{ .Release.Namespace | quote }}\n",
    "yaml: |\n{{ toYaml .Values | indent 4 }}\n",
]
REVISIONS = [
    "revision: {{ .Release.Revision | quote }}\n",
    "revision: {{ include `revision` .Release | quote }}\n",
    "revision: {{ index . `Release` `Revision` | add1 | quote }}\n",
    "revision: {{ toJson .Release | quote }}\n",
]
DATA_FILES = [
    ".env", ".config/x.ini", ".gitignore", "README.md", "conf/a.ini", "conf/b.ini~", "conf/.secret", "conf/deep/c.ini",
    "conf/deep/tmp", "conf/tmp/d.ini", "conf/[e].ini", "conf/ü ö.txt", "tmp/e.txt", "ci/values.yaml", "a.ini", "x.bak",
]  # fmt: skip
ODD_TEMPLATES = [
    "templates/retired.yaml.off", "templates/old.bak", "templates/.hidden.yaml", "templates/deep/.hidden.yaml",
    "templates/.drafts/a.yaml", "templates/tests/probe.yaml", "templates/tmp/a.yml", "templates/plain.txt",
    "templates/_partial.yaml", "templates/deep/er/est/a.tpl",
]  # fmt: skip
PATTERNS = [
    "*.off", "*.bak", "*~", "tmp", "tmp/", "/tmp", "/a.ini", "a.ini", "conf/*.ini", "conf/deep/", "/conf/deep/*",
    "templates/tests/", "*/tests", ".*", ".env", ".helmignore", "ci/", "?.ini", "[a-c].ini", "[^a].ini", "[!a].ini",
    "\\[e\\].ini", "./README.md", "*.md  ", "# *.ini", "", "charts/*/templates/*.off", "charts/*/conf", "*/*/*.ini",
    "!*[^~]", "![^.]*", "!*", "conf/a.ini/", "/", "x*[", "tests/",
]  # fmt: skip
EVENTS = ["pre-install", "post-install", "pre-upgrade", "post-upgrade", "pre-delete", "test"]
POLICIES = [None, "before-hook-creation", "hook-succeeded", "before-hook-creation,hook-succeeded"]


class Case:
    """`repository` is what reconciler gets. helm gets `sources`, from which it first packages each of `packaged`."""

    def __init__(self, seed, edition, namespace, *, on_cluster=False):
        self._shape = Random(seed)
        self._chance = Random(f"{seed}/{edition}")
        self._edition = edition
        self._namespace = namespace
        self._on_cluster = on_cluster
        self._count = 0
        self.kinds = []  # Those of all `crds/`, as `Kind.group`.
        self.sources = {}
        self.packaged = []  # Each `file://` dependency's folder, and the folder for its archive.
        self.values = []  # The text of each file for `--values`, in order.

        place = self._shape.choice(["app", "app", "app/chart", "charts/app", "app/chart.tgz"])
        is_archive = place.endswith(".tgz")
        files, scope = self._chart("root", None if is_archive else place, depth=0)
        self.sources |= {place: _archive("root", files)} if is_archive else under(place, files)
        self.chart = place
        self.repository = self.sources | self._bundle(scope)

    def _bundle(self, scope):
        files = {}

        def block(name):
            text = ""
            if self._chance.random() < 0.7:
                self.values.append(as_yaml(random_values(self._chance, scope)))
                text += "values:\n" + indented(self.values[-1], 2)
            listed = []
            if self.chart == "app" and name == "base" and self._chance.random() < 0.25:
                listed.append("values.yaml")
                self.values.append(self.sources["app/values.yaml"])
            for index in range(self._chance.randint(0, 3)):
                listed.append(self._chance.choice(["env/", "../shared/", ""]) + f"{name}-{index}.yaml")
                self.values.append(values_file(self._chance, scope))
                files[posixpath.normpath(f"app/{listed[-1]}")] = self.values[-1]
            return text + f"valuesFiles: {json.dumps(listed)}\n"

        fleet = f"defaultNamespace: {self._namespace}\nhelm:\n  releaseName: {RELEASE}\n"
        if self.chart != "app":
            fleet += f"  chart: {posixpath.relpath(self.chart, 'app')}\n"
        fleet += indented(block("base"), 2)
        if self._chance.random() < 0.7:
            fleet += "targetCustomizations:\n- clusterSelector: {}\n  helm:\n" + indented(block("own"), 4)
        return files | {"app/fleet.yaml": fleet}

    def _chart(self, name, folder, *, depth, library=False):
        """Returns a chart's files and scope. `folder` is where it will be, if `file://` can start from there."""
        shape = self._shape
        files = {"templates/_helpers.tpl": HELPERS % name}
        scope = Scope({})
        dependencies = []
        for _ in range(0 if library else shape.randint(*[(1, 3), (0, 2), (0, 1), (0, 0)][depth])):
            dependencies += self._add_subchart(files, scope, folder, depth + 1)
        version = f"1.{self._edition}.0"
        metadata = {"apiVersion": "v2", "name": name, "version": version}
        if library:
            metadata["type"] = "library"
        elif shape.random() < 0.15:
            metadata["apiVersion"] = "v1"
        if metadata["apiVersion"] == "v1":
            files["requirements.yaml"] = json.dumps({"dependencies": dependencies})
        elif dependencies:
            metadata["dependencies"] = dependencies
        files["Chart.yaml"] = json.dumps(metadata)
        files["values.yaml"] = values_file(self._chance, scope)
        if shape.random() < 0.7:
            lines = shape.sample(PATTERNS, shape.randint(1, 5))
            files[".helmignore"] = shape.choice(["", "\ufeff"]) + shape.choice(["\n", "\r\n"]).join(lines)
        return files | self._data(name) | self._templates() | self._crds(library), scope

    def _add_subchart(self, files, scope, folder, depth):
        """Adds a subchart to its parent's files and scope, and returns its entries under `dependencies`."""
        shape = self._shape
        self._count += 1
        name = f"sub{self._count}"
        form = shape.choice(["folder", "folder", "archive", "file"] if folder else ["folder", "archive"])
        place = f"libs/{name}" if form == "file" else None
        own, inner = self._chart(name, place, depth=depth, library=shape.random() < 0.15)
        entry = {"name": name, "version": shape.choice(["1.x", "^1.0.0", "*", f"1.{self._edition}.0"])}
        if form == "folder":
            files |= under(f"charts/{shape.choice([name, f'dir-{name}'])}", own)
        elif form == "archive":
            files[f"charts/{name}-1.{self._edition}.0.tgz"] = _archive(name, own)
        else:
            self.sources |= under(place, own)
            self.packaged.append((place, f"{folder}/charts"))
            entry["repository"] = f"file://{posixpath.relpath(place, folder)}"
        if form != "file" and shape.random() < 0.15:  # helm also loads a subchart that nothing lists.
            scope.below[name] = inner
            return []
        aliases = shape.choice([[None], [None], [f"{name}a"], [None, f"{name}a"], [f"{name}a", f"{name}b"]])
        scope.below |= {alias or name: inner for alias in aliases}
        return [
            entry | self._options(alias or name) | ({"alias": alias} if alias else {}) for alias in aliases
        ]

    def _options(self, key):
        shape = self._shape
        imports = ["shared", {"child": "a", "parent": "b"}, {"child": "b", "parent": "c.a"}]
        options = {
            "condition": shape.choice([f"{key}.enabled", f"missing.key,{key}.enabled", "extra", "global.a"]),
            "tags": shape.sample(TAGS, shape.randint(1, 2)),
            "import-values": shape.sample(imports, shape.randint(1, 2)),
        }
        return {option: value for option, value in options.items() if shape.random() < 0.4}

    def _data(self, name):
        texts = ["one\n", "two\r\nlines\r\n", "\ufeffmarked", "", "no newline"]
        files = {path: f"{self._chance.choice(texts)}" for path in self._shape.sample(DATA_FILES, 8)}
        filled = self._shape.choice(["{{ .Release.Revision }}", "{{ .Chart.Version }}", name])
        return files | {"conf/logo.bin": self._chance.randbytes(12), "conf/filled.txt": filled}

    def _templates(self):
        shape = self._shape
        facts = FACTS + "".join(shape.sample(MORE_FACTS, shape.randint(1, 5)))
        if shape.random() < 0.25:
            facts += shape.choice(REVISIONS)
        files = {
            "templates/facts.yaml": _config_map("facts", facts),
            "templates/extra.yaml": "{{- if .Values.extra }}\n" + _config_map("extra") + "{{- end }}",
            "templates/NOTES.txt": "Revision {{ .Release.Revision }}: not YAML: at all",
        }
        for index, path in enumerate(shape.sample(ODD_TEMPLATES, 3)):
            files[path] = _config_map(f"odd{index}")
        for index in range(shape.randint(0, 2)):
            files[f"templates/hook{index}.yaml"] = self._hook(f"hook{index}")
        optional = {
            "templates/several.yaml": f"---\n# Nothing.\n---\n{_config_map('first')}--- # Next.\n{_SECRET}---",
            "templates/workload.yaml": _WORKLOAD,
            "templates/list.yaml": "apiVersion: v1\nkind: List\nitems:\n-\n"
            + indented(_config_map("item"), 2),
            "templates/numbered.yaml": _config_map("r{{ .Release.Revision }}"),
        }
        odds = {"templates/numbered.yaml": 0.05}
        return files | {
            path: text for path, text in optional.items() if self._chance.random() < odds.get(path, 0.3)
        }

    def _hook(self, suffix):
        shape = self._shape
        annotations = {
            "helm.sh/hook": shape.choice([",", ", "]).join(shape.sample(EVENTS, shape.randint(1, 3))),
            "helm.sh/hook-weight": shape.choice([None, "-1", "5"]),
            "helm.sh/hook-delete-policy": shape.choice(POLICIES),
        }
        given = json.dumps({key: value for key, value in annotations.items() if value})
        return _config_map(
            suffix, "version: {{ .Chart.Version }}\ntext: |\n    last\n", f"annotations: {given}"
        )

    def _crds(self, library):
        if library or self._shape.random() < 0.6:
            return {}
        kind = f"Thing{len(self.kinds)}"
        group = f"{self._namespace}.example.org"
        self.kinds.append(f"{kind}.{group}")
        path = self._shape.choice(["crds/a.yaml", "crds/deep/a.yml", "crds/a.json", "crds/.a.yaml"])
        thing = f"apiVersion: {group}/v1\nkind: {kind}\nmetadata:\n  name: {_NAME}\n"
        thing += "spec:\n  edition: {{ .Chart.Version }}\n  a: {{ toJson .Values.a | quote }}\n"
        if self._on_cluster:  # helm installs `crds/` first, so a chart finds its own kinds.
            thing = (
                f'{{{{- if .Capabilities.APIVersions.Has "{group}/v1/{kind}" }}}}\n{thing}{{{{- end }}}}\n'
            )
        crd = json.dumps(o.crd(kind, group))
        return {path: crd, "crds/README.md": "Not a manifest.", "templates/thing.yaml": thing}


_NAME = '{{ include "name" . }}'
_SECRET = f"""\
apiVersion: v1
kind: Secret
metadata:
  name: {_NAME}
stringData:
  b: {{{{ toJson .Values.b | quote }}}}
"""
_WORKLOAD = f"""\
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {_NAME}
  labels:
  annotations:
    version: {{{{ .Chart.Version }}}}
    empty:
    {{{{- if .Values.a }}}}
    a: set
    {{{{- end }}}}
spec:
  replicas: 0
  selector:
    matchLabels: {{app: web}}
  template:
    metadata:
      labels: {{app: web}}
      annotations:
        checksum: {{{{ include (print .Template.BasePath "/extra.yaml") . | sha256sum | quote }}}}
    spec:
      nodeSelector:
      containers:
      - name: web
        image: web:{{{{ .Chart.Version }}}}
        resources: {{}}
        env:
        {{{{- range $key := list "a" "b" "c" }}}}{{{{ if hasKey $.Values $key }}}}
        - {{name: {{{{ $key }}}}, value: {{{{ get $.Values $key | toJson | quote }}}} }}
        {{{{- end }}}}{{{{ end }}}}
"""


def _config_map(suffix, data="version: {{ .Chart.Version }}\n", metadata=""):
    lines = "".join(line if line.startswith("{{") else f"  {line}" for line in data.splitlines(keepends=True))
    return (
        f"apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {_NAME}-{suffix}\n  {metadata}\ndata:\n{lines}"
    )


def _archive(name, files):
    return tarball(
        under(name, {path: text.encode() if isinstance(text, str) else text for path, text in files.items()})
    )
