"""The values that a flag or a recipe key takes. They may grow, but not shrink."""


def narrowings(old, new):
    """Each side may have `choices`, and a `min` and a `max` as [number, whether that number is left out]."""
    if "choices" in new and (
        lost := [each for each in old.get("choices", ["any value"]) if each not in new["choices"]]
    ):
        yield f"no longer takes {lost}"
    for end, sign in (("min", 1), ("max", -1)):
        if end in new and (end not in old or (sign * new[end][0], new[end][1]) > (sign * old[end][0], old[end][1])):
            yield f"has {new[end]} as its {end}, not {old.get(end)}"
