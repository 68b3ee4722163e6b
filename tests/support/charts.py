"""Templates that are random, or that ask the cluster."""

PASSWORD = """\
apiVersion: v1
kind: Secret
metadata: {name: db}
stringData: {password: {{ randAlphaNum 16 | quote }}}
"""


def config_map_if(condition, name):
    body = f"apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\n"
    return f"{{{{ if {condition} }}}}\n{body}{{{{ end }}}}\n"


def serves(api):
    return f'.Capabilities.APIVersions.Has "{api}"'


def finds(kind, name):
    return f'(lookup "v1" "{kind}" .Release.Namespace "{name}")'
