"""Schemas that constrained decoding has to keep to."""


def form(required=True, **properties):
    return {"type": "object", "properties": properties, "required": [*properties] if required else []}


def of(type_, **keywords):
    return {"type": type_, **keywords}


WORD, DIGIT, FLAG = of("string", maxLength=4), of("integer", minimum=0, maximum=9), of("boolean")
CAT, DOG = form(kind={"const": "cat"}, lives=DIGIT), form(kind={"const": "dog"}, good=FLAG)

SCHEMAS = {
    "any value": {},
    "string": of("string"),
    "integer": of("integer"),
    "number": of("number"),
    "several types": of(["null", "boolean", "integer"]),
    "free object": of("object"),
    "form": form(name=of("string"), age=of("integer"), member=FLAG),
    "optional fields": form(False, a=DIGIT, b=WORD, c=FLAG, d=of("null")),
    "some required": {**form(a=DIGIT, b=WORD, c=FLAG), "required": ["b"], "additionalProperties": False},
    "required but not described": {**form(a=DIGIT), "required": ["z"], "additionalProperties": FLAG},
    "number of fields": {**form(False, a=FLAG, b=FLAG, c=FLAG, d=FLAG), "minProperties": 2, "maxProperties": 3},
    "impossible optional field": form(False, a=False, b=of("integer", minimum=2, maximum=1), c=FLAG),
    "map": of("object", additionalProperties=DIGIT, minProperties=1, maxProperties=3),
    "map with chosen keys": of("object", additionalProperties=FLAG, propertyNames={"enum": ["x", "ÿ"]}),
    "nesting": form(a=form(b=form(c=of("array", items=form(d=DIGIT), maxItems=2)))),
    "enum": {"enum": ["negative", "neutral", 1, 1.5, None, True, [1, {"a": "b"}]]},
    "enum that other keywords narrow": of(["string", "integer"], enum=["a", "abc", 1, 7, None], minLength=2, minimum=5),
    "const with escapes": {"const": 'a "b" \\ \n\0 </think> <|im_end|>'},
    "non-ASCII": form(größe={"enum": ["é", "è", "日本語", "👋🏽"]}, 名前=of("string", minLength=2, maxLength=3)),
    "non-ASCII pattern": of("string", pattern="^[ぁ-ん]{2}é.{1,3}$"),
    "string lengths": form(a=of("string", minLength=3), b=of("string", maxLength=0), c=WORD),
    "pattern": of("string", pattern=r"^[A-Z]{2}-\d{3}$|^none$"),
    "integer bounds": form(a=of("integer", minimum=-17, maximum=1203), b=of("integer", exclusiveMaximum=-99.5)),
    "64-bit bounds": of("integer", exclusiveMinimum=2**63 - 4, maximum=2**63 - 1),
    "number bounds": form(a=of("number", minimum=-1.25, maximum=0.3), b=of("number", exclusiveMinimum=0, maximum=1)),
    "narrow bounds": form(a=of("number", exclusiveMinimum=0, maximum=1e-14), b=of("number", minimum=0.1, maximum=0.1)),
    "large exclusive bound": of("number", exclusiveMinimum=1e15, maximum=1e15 + 1),
    "multiples": of("integer", multipleOf=7, minimum=-30, exclusiveMaximum=28),
    "array lengths": form(a=of("array", items=DIGIT, minItems=2, maxItems=4), b=of("array", maxItems=0)),
    "tuple": of("array", prefixItems=[WORD, DIGIT], minItems=2, maxItems=2),
    "tuple with more": of("array", prefixItems=[FLAG, WORD], items=DIGIT, minItems=1, maxItems=5),
    "references": {**form(a={"$ref": "#/$defs/a~1b"}, b={"$ref": "#/$defs/%C3%A9"}), "$defs": {"a/b": CAT, "é": WORD}},
    "reference with more": {"$ref": "#/definitions/digit", "minimum": 7, "definitions": {"digit": DIGIT}},
    "tree": {**form(value=DIGIT, children=of("array", items={"$ref": "#"}, maxItems=2)), "required": ["value"]},
    "linked list": form(value=FLAG, next={"anyOf": [{"$ref": "#"}, of("null")]}),
    "anyOf with more": of("integer", minimum=0, anyOf=[{"maximum": 2}, {"minimum": 98, "maximum": 99}]),
    "oneOf by a const": {"oneOf": [CAT, DOG]},
    "oneOf by type": {"oneOf": [WORD, DIGIT, of("array", items=FLAG)]},
    "allOf": {"allOf": [form(a=DIGIT), form(a={"minimum": 8}, b=FLAG)]},
    "closed allOf": {"allOf": [{**form(a=DIGIT), "additionalProperties": False}, form(False, b=FLAG)]},
    "dates": form(day=of("string", format="date"), moment=of("string", format="date-time")),
    "identifiers": form(**{name: of("string", format=name) for name in ("uuid", "ipv4", "ipv6", "email")}),
}
