"""Settings under the dotted keys that users type."""

from typing import Any


def key_in(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def flattened(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat
