"""The server reads the body of an apply as YAML, which treats some characters unlike JSON."""

import json

from tests.support import objects as o


def test_any_text_reaches_the_cluster_unchanged(app):
    data = {f"u{ord(sign):04x}": f"a {sign} b" for sign in "\x7f\x80\x85\x9f\u2028\u2029\ufeff\uffffé😀"}
    app.repo.commit({"app.json": json.dumps(o.config_map("text", data=data))})

    app.cli("sync")

    assert app.get("ConfigMap", "text", "data") == data
    app.cli("diff")
