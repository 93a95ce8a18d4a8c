"""JSON schemas of the kinds that people send."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def list_of(items, **bounds):
    return {"type": "array", "items": items} | bounds


STRING, INTEGER = {"type": "string", "maxLength": 12}, {"type": "integer"}
NODE = record(value=INTEGER, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})

SCHEMAS = [
    record(name={"type": "string"}),
    record(name=STRING, age={"type": "integer", "minimum": 0, "maximum": 130}),
    record(price={"type": "number", "exclusiveMinimum": -1.5, "maximum": 99.25}, sold={"type": "boolean"}),
    record(colour={"enum": ["red", "grün", "中文", 3, None]}),
    record(kind={"const": 'a "quoted"\nline'}, count={"type": "integer", "multipleOf": 5}),
    record(tags=list_of(STRING, minItems=2, maxItems=4)),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(note={"type": ["string", "null"], "minLength": 3, "maxLength": 6}),
    record(owner=record(name=STRING, address=record(city=STRING, zip=INTEGER))),
    record(rows=list_of(record(x=INTEGER, y=INTEGER), maxItems=3)),
    record(pair={"type": "array", "prefixItems": [STRING, INTEGER], "items": False, "minItems": 2}),
    record(pet={"oneOf": [record(kind={"const": "cat"}, lives=INTEGER), record(kind={"const": "dog"}, bark=STRING)]}),
    record(both={"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]}),
    record(list={"$ref": "#/$defs/node"}) | {"$defs": {"node": NODE}},
    record(a=STRING, b=INTEGER, c={"type": "boolean"}) | {"required": ["b"]},
    {"type": "object", "additionalProperties": INTEGER, "maxProperties": 2},
    {"type": "object", "properties": {"open": {}}, "required": ["open"]},
    list_of(list_of({"type": "boolean"}, maxItems=2), minItems=1, maxItems=3),
    {"anyOf": [STRING, record(error=STRING)]},
]
