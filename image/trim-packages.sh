#!/usr/bin/env bash
# Removes from the image's Python packages what the daemon never loads. tests/e2e/test_image.py uses what is left.
set -euo pipefail
cd /opt/reconciler/lib/python3*/site-packages

# The generated classes for each Kubernetes kind, 120 MB, are imported only by code that names them.
find kubernetes/{,aio/}client/{api,models} -type f ! -name __init__.py -delete
# `validate` reads one file for each version of Kubernetes, and none of the descriptions in it.
find kubernetes_validate/kubernetes-json-schema -type f ! -path '*-local/_definitions.json' -delete
rm kubernetes_validate-*.dist-info/RECORD  # This list of the files is itself 2 MB.
python - kubernetes_validate/kubernetes-json-schema/*/_definitions.json <<'END'
import json, pathlib, sys

def without_description(node):
    # A description that is not text is the schema of a field of that name.
    return {key: value for key, value in node.items() if not (key == "description" and isinstance(value, str))}

for path in map(pathlib.Path, sys.argv[1:]):
    path.write_text(json.dumps(json.loads(path.read_bytes(), object_hook=without_description)))
END
# Interpreters run in Lua 5.1, and CEL sees no protocol buffers.
find lupa -name 'lua*.so' ! -name 'lua51.*' -delete
rm cel_expr_python/ext/ext_proto.*.so
find . \( -name '*.c' -o -name '*.pyx' -o -name '*.pxd' -o -name '*.pyi' \) -delete
find . -depth -type d -empty -delete

# helm comes without symbols, and strip cannot read conda-forge's sops.
find . -name '*.so' -exec strip /usr/local/bin/kustomize {} +

# The root is read-only in a Pod, so Python could not keep the bytecode that it compiles there.
python -m compileall -q -j 0 .
