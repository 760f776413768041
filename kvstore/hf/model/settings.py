"""A model's config, as a file records it."""

import contextlib
import hashlib
import json
from typing import Any

# Settings that differ between two loads of one model and leave its keys alone.
_INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache", "return_dict"}


def _relevant(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        str(name): _relevant(value)
        for name, value in config.items()
        if name not in _INCIDENTAL and not str(name).startswith("output_") and not str(name).endswith("_token_id")
    }


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in settings.items():
        flat.update(_flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value})
    return flat


def _values(config: Any) -> dict[str, Any]:
    return _flat(json.loads(json.dumps(_relevant(config.to_dict()), default=str)))


def fingerprint(config: Any) -> str:
    return hashlib.sha256(json.dumps(_values(config), sort_keys=True).encode()).hexdigest()


def plain_settings(config: Any) -> dict[str, Any]:
    """Every setting by its dotted name, and the names of those that have their default value."""
    values, defaults = _values(config), {}
    with contextlib.suppress(ValueError, TypeError):  # a config that joins two models has no defaults
        defaults = _values(type(config)())
    return {"values": values, "defaults": [name for name, value in values.items() if value == defaults.get(name)]}


def difference(saved: dict[str, Any], config: Any) -> str | None:
    """Name the first setting that differs. One that only one side knows does not, while it has its default value."""
    now = plain_settings(config)
    for name in sorted(saved["values"].keys() | now["values"].keys()):
        sides = [side for side in (saved, now) if name in side["values"]]
        then, current = (side["values"].get(name) for side in (saved, now))
        if (
            json.dumps(then) != json.dumps(current)
            and then != current
            and (len(sides) == 2 or name not in sides[0]["defaults"])
        ):
            return f"its config has {name} = {then!r}, but this model's has {current!r}"
    return None


def version_1_fingerprint(config: Any) -> str:
    settings = json.dumps(_relevant(config.to_diff_dict()), sort_keys=True, default=str)
    return hashlib.sha256(settings.encode()).hexdigest()
