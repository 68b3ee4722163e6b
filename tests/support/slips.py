"""Secret values, the slips that people make in writing them, and the kinds of bundle that carry them."""

import base64
import string
import textwrap

from reconciler.api.secrecy import Secrecy

# What follows a key such as `stringData:`, with VALUE for the secret.
SLIPS = [
    " {pw: VALUE}",
    " {pw:VALUE}",
    " {pw=VALUE}",
    " {pw VALUE}",
    " {pw, VALUE}",
    " {pw: a,VALUE}",
    " {VALUE==}",
    " {VALUE:x}",
    " {pw:VALUE: 1}",
    " {pw:VALUE: eA==}",
    " {pw: {VALUE}}",
    " {pw: [VALUE]}",
    " {pw: {{VALUE: a}}}",
    " {pw: *VALUE}",
    " {pw: !!int VALUE}",
    ' {pw: "VALUE}',
    " {pw: VALUE!}",
    " [pw=VALUE]",
    " VALUE",
    "\n  pw:VALUE",
    "\n  pw=VALUE\n  user: eA==",
    "\n  pw:\n  VALUE",
    "\n  pw:\n  VALUE:",
    "\n  pw: VALUE: x",
    "\n  - pw: VALUE",
    " {}\nVALUE:",
    " {}\npw=VALUE: x",
]
_HEAD = "apiVersion: v1\nkind: Secret\nmetadata: {name: NAME}\n"
_PLAIN = _HEAD + "stringData: {user: ada}\n"
_CHART = "apiVersion: v2\nname: app\nversion: 1.0.0\n"


def new_secret(random):
    """It is valid as a key and as base64."""
    return "".join(random.choices(string.ascii_letters, k=20))


def all_hidden():
    secrecy = Secrecy()
    secrecy.hide_unknown()
    return secrecy


def leaked(secrets, text):
    """The secrets of which the text has the start or the end, plainly or in base64."""
    lowered = text.lower()
    return {
        secret
        for secret in secrets
        if secret[:7].lower() in lowered
        or secret[-7:].lower() in lowered
        or base64.b64encode(secret.encode()).decode()[:12] in text
    }


def carriers(slip):
    """By name, the files of bundles that hold the slip. NAME stands for the Secret's name."""

    def block(key, indent=0):
        return textwrap.indent(f"{key}:{slip}\n", " " * indent)

    secret = _HEAD + block("stringData")
    from_values = _HEAD + "stringData: {{ toJson .Values.auth }}\n"
    closed = '{"properties": {"auth": {"type": "object", "additionalProperties": false}}}'
    return {
        "raw": {"s.yaml": secret},
        "data": {"s.yaml": _HEAD + block("data")},
        "misspelt": {"s.yaml": secret.replace("kind: Secret", "kind: secret")},
        "list": {"s.yaml": "apiVersion: v1\nkind: List\nitems:\n-\n" + textwrap.indent(secret, "  ")},
        "wrapped": {
            "s.yaml": "apiVersion: example.com/v1\nkind: Wrapper\nmetadata: {name: NAME}\nspec:\n"
            + textwrap.indent(secret, "  ")
        },
        "hook": {"s.yaml": secret.replace("NAME}", "NAME, annotations: {helm.sh/hook: pre-install}}")},
        "federated": {
            "s.yaml": "apiVersion: types.kubefed.io/v1beta1\nkind: FederatedSecret\nmetadata: {name: NAME}\n"
            "spec:\n  placement: {clusterSelector: {}}\n  template:\n" + block("stringData", 4)
        },
        "patch": {
            "s.yaml": _PLAIN,
            "p.yaml": "apiVersion: reconciler.gitops/v1\nkind: Patch\nmetadata: {name: NAME}\npatch:\n"
            "  apiVersion: v1\n  kind: Secret\n  ops:\n  - op: add\n    path: /data\n" + block("value", 4),
        },
        "overlay": {
            "s.yaml": _PLAIN,
            "overlays/x/s_patch.yaml": block("stringData"),
            "fleet.yaml": "yaml: {overlays: [x]}",
        },
        "resource": {"s.yaml": secret, "kustomization.yaml": "resources: [s.yaml]"},
        "merge": {
            "s.yaml": _PLAIN,
            "p.yaml": secret,
            "kustomization.yaml": "resources: [s.yaml]\npatches: [{path: p.yaml}]",
        },
        "literals": {"kustomization.yaml": "secretGenerator:\n- name: NAME\n" + block("literals", 2)},
        "envs": {
            "s.env": slip.strip(" {}"),
            "kustomization.yaml": "secretGenerator: [{name: NAME, envs: [s.env]}]",
        },
        "template": {"Chart.yaml": _CHART, "templates/s.yaml": secret.replace("{{", "{ {")},
        "values": {
            "Chart.yaml": _CHART,
            "templates/s.yaml": from_values,
            "fleet.yaml": "helm:\n  values:\n" + block("auth", 4),
        },
        "schema": {
            "Chart.yaml": _CHART,
            "templates/s.yaml": from_values,
            "values.schema.json": closed,
            "fleet.yaml": "helm:\n  values:\n" + block("auth", 4),
        },
        "defaults": {
            "Chart.yaml": _CHART,
            "templates/s.yaml": from_values,
            "values.schema.json": closed,
            "values.yaml": block("auth"),
        },
    }
