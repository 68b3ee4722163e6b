"""Substitutes `${VAR}` in rendered objects, for Flux's postBuild and for that of `fleet.yaml`."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from reconciler.api.config import Cluster
from reconciler.api.data import Object, dig, encode
from reconciler.api.errors import InputError
from reconciler.api.fleet import Options
from reconciler.api.yaml_reader import Document
from reconciler.api.yaml_writer import write_documents
from reconciler.render.job import Rendered
from reconciler.render.objects import read_objects
from reconciler.render.substitution import SubstitutionError, is_variable_name, substitute

_OPT_OUT = "kustomize.toolkit.fluxcd.io/substitute"


def variables_of(options: Options, cluster: Cluster) -> dict[str, str] | None:
    """Returns a bundle's variables on a cluster, or None if it substitutes nothing."""
    if options.post_build is None:
        return None
    of_cluster = {
        name: value if isinstance(value, str) else encode(value).decode()
        for name, value in cluster.spec.template_values.items()
        if is_variable_name(name) and isinstance(value, str | int | float)
    }
    variables = {"CLUSTER_NAME": cluster.name, **of_cluster, **options.post_build.substitute}
    return {name: value.replace("\n", "") for name, value in variables.items()}


def with_variables(rendered: Rendered, variables: Mapping[str, str]) -> Rendered:
    """Returns the output with its variables substituted. Unlike under Flux, one that is not set is an error."""

    def change(document: Document) -> Document:
        def refuse(name: str) -> None:
            remedy = f"set it, give it a default as in ${{{name}:=text}}, or write $${{ for a literal ${{"
            raise document.error((), f"the variable {name} is not set", remedy=remedy)

        if b"$" not in encode(document.value):
            return document
        text = write_documents([document.value])
        return replace(document, value=substituted(text, document, variables, refuse))

    return replace(rendered, objects=list(map(change, rendered.objects)))


def substituted(
    text: str, document: Document, variables: Mapping[str, str], unknown: Callable[[str], None] | None
) -> Object:
    """Returns an object with the variables substituted into its YAML, `text`. So a variable can change a type."""
    obj: Object = document.value
    if "$" not in text or any(
        dig(obj, "metadata", part, _OPT_OUT) == "disabled" for part in ("labels", "annotations")
    ):
        return obj
    title = f"{obj['kind']} {obj['metadata']['name']}"
    try:
        text = substitute(text, variables, unknown=unknown)
    except SubstitutionError as error:
        remedy = f"write $${{ for a literal ${{, or annotate it with {_OPT_OUT}: disabled"
        raise document.error((), f"in {title}, {error.problem}", remedy=remedy) from None
    try:
        results = read_objects(text.encode(), document.path)
    except InputError:  # Its message may quote a variable's value.
        results = []
    if len(results) != 1:
        problem = f"{title} is no valid object once its variables are substituted"
        raise document.error(
            (), problem, remedy="check that each variable is set, and fits its place in the YAML"
        )
    result: Object = results[0].value
    return result
