"""The keys of a JSON document, and the types of their values."""


def shape_of(value):
    """The types at each path. All the items of a list share one path."""
    types = {}
    for path, kind in _walk(value, ""):
        types.setdefault(path, set()).add(kind)
    return {path: sorted(kinds) for path, kinds in types.items()}


def differences(old, new):
    """Between two shapes. A key may be added, and one that was only ever null may hold anything."""
    for path, kinds in old.items():
        if path not in new:
            if not path.endswith("[]"):  # A list may be empty, but then the keys of its items are missed.
                yield f"{path} is gone"
        elif kinds != ["null"] and not set(new[path]) <= {*kinds, *(["int"] if "float" in kinds else [])}:
            yield f"{path} is {' or '.join(new[path])}, not {' or '.join(kinds)}"


def _walk(value, path):
    yield path or ".", "null" if value is None else type(value).__name__
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _walk(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _walk(item, f"{path}[]")
