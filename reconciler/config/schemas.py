"""Generates JSON Schemas for editors from the models that the daemon itself reads with."""

from collections.abc import Mapping

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from reconciler.api.data import Object
from reconciler.api.durations import parse_duration
from reconciler.api.fleet import FleetFile
from reconciler.api.schema import Spec
from reconciler.config.documents import KINDS
from reconciler.interpret.declarative import Interpreter
from reconciler.interpret.lua.adapters import Customization

_DRAFT = "http://json-schema.org/draft-07/schema#"  # The one that editors support best.
_DURATION = r"^(0|(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|ms|s|m|h))+)$"


class _AsWritten(GenerateJsonSchema):
    """Describes what users write, which `api.schema.parse` tidies before a model sees it."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        if schema["function"]["function"] is parse_duration:
            return {"anyOf": [{"type": "string", "pattern": _DURATION}, {"const": 0}]}
        return super().function_before_schema(schema)

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        inner = self.generate_inner(schema["schema"])
        default = schema.get("default")
        options = [option for option in inner.get("anyOf", [inner]) if option != {"type": "null"}]
        shown = {"default": default} if default and isinstance(default, str | int) else {}
        return {"anyOf": [*options, {"type": "null"}], **shown}  # A key with no value is left out.

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        model = schema["cls"]
        block = super().model_schema(schema)
        assert issubclass(model, Spec)
        block.pop("description", None)  # Docstrings speak to this project's developers.
        block["properties"] |= {
            key: {"description": f"Has no effect: {why}." if why else "Has no effect."}
            for key, why in model.inert.items()
        }
        return block | {"additionalProperties": False}


def fleet() -> Object:
    references, definitions = _generate({"": FleetFile})
    return {
        "$schema": _DRAFT,
        "title": "fleet.yaml",
        "anyOf": [references[""], {"type": "null"}],
    } | definitions


def config() -> Object:
    models: dict[str, type[Spec]] = {kind: model for kind, (_, model, _) in KINDS.items()}
    models |= {"Interpreter": Interpreter, "ResourceInterpreterCustomization": Customization}
    references, definitions = _generate(models)
    return {
        "$schema": _DRAFT,
        "title": "A document of reconciler's configuration",
        "type": "object",
        "required": ["apiVersion", "kind"],
        "properties": {"kind": {"enum": [*sorted(models), "List"]}},
        "allOf": [
            {"if": {"required": ["kind"], "properties": {"kind": {"const": kind}}}, "then": references[kind]}
            for kind in sorted(models)
        ],
    } | definitions


def _generate(models: Mapping[str, type[Spec]]) -> tuple[Object, Object]:
    """Returns a reference to each model's schema, and the definitions that the references point to."""
    references, top = models_json_schema(
        [(model, "validation") for model in models.values()],
        ref_template="#/definitions/{model}",
        schema_generator=_AsWritten,
    )
    by_name = {name: references[model, "validation"] for name, model in models.items()}
    return by_name, {"definitions": top["$defs"]}
