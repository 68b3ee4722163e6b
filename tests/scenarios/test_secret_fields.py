"""A preview hides the fields that a secret flows into, and shows every other change of the same bundle."""

import json
import os
import random

import pytest

from tests.scenarios.test_secrets_stay_hidden import everything_served
from tests.support import objects as o
from tests.support.bundles import chart
from tests.support.slips import leaked, new_secret
from tests.support.sops import ONLY_DATA

PIPES = [
    "toString", "b64enc", "b32enc", "sha256sum", "upper", "substr 2 15", "toJson", "urlquery",
    'printf "ada:%s" | b64enc', 'printf "%s@db:5432/shop"', 'splitList "" | reverse | join ""',
]  # fmt: skip
SOURCES = {
    "valuesFrom": "{{ $secret := .Values.password }}",
    "sops": "{{ $secret := .Values.password }}",
    "lookup": '{{ $found := lookup "v1" "Secret" .Release.Namespace "source" }}'
    '{{ $secret := dig "data" "password" "bm9uZQ==" $found | b64dec }}',
}
TEMPLATE = """
apiVersion: v1
kind: ConfigMap
metadata: {name: NAME}
data:
  derived: {{ $secret | PIPE | quote }}
  {{ $secret }}: a key
  file: |
    [database]
    password = {{ $secret | PIPE }}
  colour: {{ .Values.colour }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: NAME}
spec:
  selector: {matchLabels: {app: NAME}}
  template:
    metadata:
      labels: {app: NAME}
      annotations: {checksum: {{ $secret | PIPE | quote }}}
    spec:
      serviceAccountName: {{ $secret | lower }}
      containers:
      - name: app
        image: example.org/{{ .Values.colour }}
        args: [{{ $secret | PIPE | quote }}, --public]
        env:
        - {name: COLOUR, value: {{ .Values.colour }}}
        - {name: PASSWORD, value: {{ $secret | PIPE | quote }}}
"""


def planted(app):
    """Returns what the templates have made of the secrets."""
    found = []
    for name in map(str.lower, SOURCES):
        pod = app.get("Deployment", name, "spec", "template")
        data = app.get("ConfigMap", name, "data")
        container = pod["spec"]["containers"][0]
        found += [
            data["derived"],
            data["file"].split(" = ")[1].strip(),
            pod["metadata"]["annotations"]["checksum"],
        ]
        found += [container["args"][0], container["env"][1]["value"]]
    return {text.strip('"').removesuffix("@db:5432/shop") for text in found}


@pytest.mark.parametrize("seed", range(int(os.environ.get("FLOW_SEEDS", "1"))))
def test_planted_secrets_are_hidden_and_all_else_is_shown(app, sops, seed):
    chance = random.Random(seed)
    app.source += ("--age-key-file", sops.key_file)
    app.server.create(o.secret("source", app.namespace))
    secrets = set()

    def release(colour):
        secret = new_secret(chance)
        secrets.add(secret)
        data = {"password": secret, "values.yaml": f"password: {secret}"}
        app.patch("Secret", "source", {"stringData": data})
        files = {"sops/secret.yaml": sops.encrypt({"password": secret})}
        for source, preamble in SOURCES.items():
            text = TEMPLATE.replace("NAME", source.lower())
            while "PIPE" in text:
                text = text.replace("PIPE", chance.choice(PIPES), 1)
            helm = {"values": {"colour": colour, "password": "none"}}
            if source == "valuesFrom":
                helm["valuesFrom"] = [{"secretKeyRef": {"name": "source"}}]
            elif source == "sops":
                helm["valuesFiles"] = ["secret.yaml"]
            files |= chart(source.lower(), {"all": preamble + text}, fleet={"helm": helm})
        return app.repo.commit(files)

    base = release("red")
    printed = [app.cli("diff", status=1), app.cli("sync")]
    secrets |= planted(app)
    app.patch("Deployment", "lookup", {"spec": {"template": {"spec": {"dnsPolicy": "Default"}}}})
    release("green")
    diff = app.cli("diff", status=1)
    plans = [app.cli("plan", "--base", base, "-o", form, status=1) for form in ("text", "json", "markdown")]
    app.run(state="NotReady")
    secrets |= planted(app)

    everything = "\n".join([*printed, diff, *plans, everything_served(app.daemon)])
    assert not leaked(secrets, everything)
    for line in ("-  colour: red", "+  colour: green", "-          value: red", "+          value: green"):
        assert diff.splitlines().count(line) == len(SOURCES), line
    assert (
        diff.count("image: example.org/green") == diff.count("derived: (hidden, new value)") == len(SOURCES)
    )
    assert plans[0].count('.image: "example.org/red" -> "example.org/green"') == len(SOURCES)
    assert "data.derived: changed (hidden)" in plans[0]


KEEPS_ITS_PASSWORD = """
{{- $old := lookup "v1" "Secret" .Release.Namespace "login" }}
{{- if and .Release.IsUpgrade (not $old) }}{{ fail "give the present password" }}{{ end }}
apiVersion: v1
kind: Secret
metadata: {name: login}
data: {password: {{ $old | dig "data" "password" (randAlphaNum 12 | b64enc) }} }
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  ports: [{name: {{ .Values.name }}, port: {{ .Values.port }} }]
"""


def test_a_chart_that_looks_up_its_password_shows_its_changes_and_the_servers_words(app, tools):
    def release(name, port):
        values = {"helm": {"values": {"name": name, "port": port}}}
        return app.repo.commit(chart("app", {"all": KEEPS_ITS_PASSWORD}, fleet=values))

    base = release("http", 8081)
    app.cli("sync")
    release("http", 8082)
    assert "spec.ports[name=http].port: 8081 -> 8082" in app.cli("plan", "--base", base, status=1)
    assert "+    port: 8082" in app.cli("diff", status=1)
    app.cli("sync")
    app.cli("diff")

    release("Not_Valid", 8082)
    diff = app.cli("diff", status=1)
    assert 'Invalid value: "Not_Valid"' in diff
    assert "-    protocol" not in diff
    assert 'Invalid value: "Not_Valid"' in app.cli("sync", status=1)


def test_a_chart_that_parses_a_certificate_that_it_looks_up_still_shows_its_changes(app, tools):
    template = """
{{- $old := lookup "v1" "Secret" .Release.Namespace "ca" }}
{{- $ca := genCA "ca" 1 }}
{{- if $old }}{{ $ca = buildCustomCert (index $old.data "crt") (index $old.data "key") }}{{ end }}
apiVersion: v1
kind: Secret
metadata: {name: ca}
data: {crt: {{ b64enc $ca.Cert }}, key: {{ b64enc $ca.Key }} }
---
apiVersion: v1
kind: ConfigMap
metadata: {name: app}
data:
  colour: {{ .Values.colour }}
  key: {{ quote $ca.Key }}
  sum: {{ print $ca.Key .Values.colour | sha256sum | quote }}
"""
    for colour in ("red", "green", "blue"):
        app.repo.commit(chart("app", {"all": template}, fleet={"helm": {"values": {"colour": colour}}}))
        diff = app.cli("diff", status=1)
        app.cli("sync")
        if colour != "red":
            assert f"+  colour: {colour}" in diff
            assert "-  sum: (hidden, old value)" in diff
            assert "PRIVATE" not in diff


def test_the_refusal_of_an_object_with_a_secret_field_is_not_quoted(app, sops):
    secret = "Xk3vPq9w_Lm2zRt7bNc5d"
    service = o.manifest("v1", "Service", "web", spec={"ports": [{"name": "{{ .Values.name }}", "port": 80}]})
    files = chart("app", {"web": service}, fleet={"helm": {"valuesFiles": ["secret.yaml"]}})
    app.repo.commit(files | {"app/secret.yaml": sops.encrypt({"name": secret})})
    app.source += ("--age-key-file", sops.key_file)

    printed = app.cli("diff", status=1) + app.cli("sync", status=1)

    assert "spec.ports[0].name" in printed
    assert not leaked([secret], printed)


@pytest.mark.parametrize("flags", [(), (ONLY_DATA,)], ids=["whole", "only data"])
def test_an_encrypted_manifest_hides_nothing_of_its_neighbours(app, sops, flags):
    secret = o.manifest("v1", "Secret", "login", stringData={"password": "Xk3vPq9wLm2zRt7bNc5d"})
    files = {
        "kustomization.yaml": "resources: [web.yaml, secret.yaml]",
        "secret.yaml": sops.encrypt(secret, *flags),
    }
    base = app.repo.commit(files | {"web.yaml": o.deployment("web")})
    keyless = app.source
    app.source += ("--age-key-file", sops.key_file)
    app.cli("sync")
    app.repo.commit({"web.yaml": o.deployment("web", image="nginx:2")})

    assert "image: nginx:2" in app.cli("diff", status=1)
    for source in (app.source, keyless):
        app.source = source
        [change] = json.loads(app.cli("plan", "--base", base, "-o", "json", status=1))["bundles"][0][
            "groups"
        ][0]["changes"]
        assert [field["after"] for field in change["fields"]] == ["nginx:2"]
    app.cli("validate", "--strict")
    assert "there is no key" in app.cli("diff", status=2)


def test_keys_and_parts_of_secret_values_show_nowhere(app, sops):
    token, password, field = "Xk3vPq9wLm2zRt7bNc5d", "Bn8sWe4yHj6uFg1aZq0p", "Jd5rTy7uKl3vCx9bMw2e"
    values = f"{{tokens: {{{token}: ada}}, dsn: 'ada:{password}', extra: {{{field}: 1}}}}"
    app.server.create(o.secret("source", app.namespace, data={"values.yaml": values}))
    from_secret = {"helm": {"valuesFrom": [{"secretKeyRef": {"name": "source"}}]}}
    head = "apiVersion: v1\nmetadata: {name: app}\n"
    parts = """kind: ConfigMap
data:
  tokens: {{ keys .Values.tokens | join "," }}
  password: {{ index (splitList ":" .Values.dsn) 1 }}
  colour: red
"""
    app.repo.commit(
        chart("parts", {"map": head + parts}, fleet=from_secret)
        | chart("field", {"web": head + "kind: Service\nspec: {{ toJson .Values.extra }}"}, fleet=from_secret)
        | chart(
            "fails",
            {"a": '{{ fail (cat "wrong" (splitList ":" .Values.dsn | last | upper)) }}'},
            fleet=from_secret,
        )
        | chart("dollar", {"map": o.config_map("other")}, fleet={"helm": {"valuesFiles": ["secret.yaml"]}})
        | {"dollar/secret.yaml": sops.encrypt({"password": f"a${{ .{password} }}"})}
    )
    app.source += ("--age-key-file", sops.key_file)

    printed = app.cli("diff", status=2) + app.cli("sync", status=1)

    assert not leaked([token, password, field], printed)
    for words in (
        "+  colour: red",
        "helm: wrong ***",
        "(hidden key): field not declared",
        "disablePreProcess",
    ):
        assert words in printed


def test_values_from_the_bundles_own_generator_hide_only_what_is_encrypted(app, sops):
    generators = [{"name": name, "files": [f"values.yaml={name}.yaml"]} for name in ("plain", "private")]
    sources = [{"configMapKeyRef": {"name": name}} for name in ("plain", "private")]
    template = o.config_map("result", colour="{{ .Values.colour }}", password="{{ .Values.password }}")
    files = chart("app", {"map": template}, fleet={"helm": {"valuesFrom": sources}}) | {
        "app/kustomization.yaml": {"configMapGenerator": generators},
        "app/private.yaml": sops.encrypt({"password": "Xk3vPq9wLm2zRt7bNc5d"}),
    }
    app.repo.commit(files | {"app/plain.yaml": "colour: red"})
    app.source += ("--age-key-file", sops.key_file)
    app.cli("sync")
    app.cli("diff")
    app.repo.commit({"app/plain.yaml": "colour: green"})

    diff = app.cli("diff", status=1)

    assert "-  colour: red\n+  colour: green\n   password: (hidden)" in diff
