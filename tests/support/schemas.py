"""Seeded random JSON Schemas, whose answers are short."""


def random_schema(random, depth=0):
    leaves = [
        {"type": "string", "maxLength": random.randint(1, 5)},
        {"type": "string", "pattern": "^[a-f]{2}-[0-9]$"},
        {"type": "string", "format": "date"},
        {"type": "integer", "minimum": random.randint(-50, 0), "maximum": random.randint(1, 500)},
        {"type": "number", "minimum": 0, "maximum": 1.5},
        {"type": ["boolean", "null"]},
        {"enum": random.sample(["red", "green", 'q"é', 3, None, [1]], 3)},
        {"const": {"<|end|>": "🙂"}},
    ]
    kind = random.choice(["object", "object", "array", "anyOf", "leaf", "leaf", "leaf"]) if depth else "object"
    if kind == "leaf" or depth > 2:
        return random.choice(leaves)
    if kind == "array":
        return {"type": "array", "items": random_schema(random, depth + 1), "minItems": 1, "maxItems": 2}
    if kind == "anyOf":
        return {"anyOf": [random_schema(random, depth + 1) for _ in range(2)]}
    names = random.sample(["id", "name", "names", "a b", "été", "items"], random.randint(1, 3))
    properties = {name: random_schema(random, depth + 1) for name in names}
    return {"type": "object", "properties": properties, "required": names[:2], "additionalProperties": False}
