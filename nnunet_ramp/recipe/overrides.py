"""The `ramp` block of a plans configuration: nested settings laid over a trainer's recipe."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, get_args

from pydantic import ValidationError

from nnunet_ramp.errors import RampError, suggestion
from nnunet_ramp.recipe.settings import Recipe, Settings

BLOCK_KEY = "ramp"
_SWITCHES = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False, "none": False}


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """`["epochs=10", "vicinal.alpha=1", "teacher=off"]` as a block."""
    block: dict[str, Any] = {}
    seen: list[str] = []
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            raise RampError(f"'{assignment}' is not a setting. Write KEY=VALUE, such as epochs=10.")
        if key in seen:
            raise RampError(f"The setting {key} is given twice.")
        seen.append(key)
        nested: Any = _value(text)
        for part in reversed(key.split(".")):
            nested = {part: nested}
        _combine(block, nested)
    return block


def merged(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Two blocks as one, where the upper one wins."""
    result = dict(lower)
    for key, value in upper.items():
        if isinstance(result.get(key), Mapping) and (value is True or isinstance(value, Mapping)):
            value = merged(result[key], {} if value is True else value)
        result[key] = value
    return result


def overridden(
    recipe: Recipe, block: Mapping[str, Any], *, fixed_for: str | None = None, free: Collection[str] = ()
) -> Recipe:
    """The recipe with the block's settings.

    `fixed_for` names a trainer whose ingredients must stay as they are, but for the `free` ones.
    """
    try:
        return Recipe.model_validate(_apply(Recipe, recipe.model_dump(), block, "", fixed_for, free))
    except ValidationError as error:
        faults = [
            f"{_setting_at(fault['loc'])}: {fault['msg'].removeprefix('Value error, ')}"
            + ("" if isinstance(fault["input"], Mapping) else f" (found {fault['input']!r})")
            for fault in error.errors()
        ]
        raise RampError("The recipe is not valid:\n  " + "\n  ".join(faults)) from None


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as dotted keys and values."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _setting_at(location: Iterable[int | str]) -> str:
    """Without the alternative of a union, such as `constrained-int`, that pydantic appends."""
    known = set(_all_keys(Recipe))
    return max((path for path in accumulate(map(str, location), "{}.{}".format) if path in known), default="", key=len)


def _value(text: str) -> Any:
    if text.lower() in _SWITCHES:
        return _SWITCHES[text.lower()]
    if text.isdecimal():
        return int(text)
    try:
        return float(text) if any(character.isdigit() for character in text) else text
    except ValueError:
        return text


def _combine(block: dict[str, Any], addition: Mapping[str, Any]) -> None:
    for key, value in addition.items():
        present = block.get(key, True)
        if key not in block or (present is True and isinstance(value, Mapping)):
            block[key] = value
        elif isinstance(present, dict) and (value is True or isinstance(value, Mapping)):
            _combine(present, {} if value is True else value)
        else:
            raise RampError(f"The settings for '{key}' contradict each other: it is switched off, and given options.")


def _ingredient(model: type[Settings], key: str) -> type[Settings] | None:
    kinds = get_args(model.model_fields[key].annotation)
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)), None)


def _is_switch(model: type[Settings], key: str) -> bool:
    kind = model.model_fields[key].annotation
    return bool in (kind, *get_args(kind))


def _all_keys(model: type[Settings], prefix: str = "") -> Iterator[str]:
    for key in model.model_fields:
        yield prefix + key
        if ingredient := _ingredient(model, key):
            yield from _all_keys(ingredient, f"{prefix}{key}.")


def _apply(
    model: type[Settings], values: dict[str, Any], block: Any, prefix: str, fixed_for: str | None, free: Collection[str]
) -> Any:
    if not isinstance(block, Mapping):
        raise RampError(f"'{prefix[:-1] or BLOCK_KEY}' takes on, off or nested settings, not {block!r}.")
    result = dict(values)
    for key, value in block.items():
        path = prefix + key
        if key not in model.model_fields:
            typed, _ = next(flattened({path: value}), (path, None))
            raise RampError(f"There is no setting '{typed}'. {suggestion(typed, _all_keys(Recipe))}")
        ingredient = _ingredient(model, key)
        if ingredient is None:
            if key == "continue_from" and value is False:
                value = None
            if isinstance(value, bool) and not _is_switch(model, key):
                raise RampError(f"'{path}' takes a number, not on or off.")
            result[key] = value
            continue
        wanted = value is not None and value is not False
        if fixed_for and key not in free and wanted != (values.get(key) is not None):
            raise RampError(
                f"The configuration would {'add' if wanted else 'remove'} '{path}', but the ingredients of {fixed_for} "
                "are fixed. Use -tr nnUNetTrainerRAMP for your own mix, or a configuration without that setting."
            )
        options = {} if value is True else value
        present = values.get(key) or {}
        result[key] = _apply(ingredient, present, options, f"{path}.", fixed_for, free) if wanted else None
    return result
