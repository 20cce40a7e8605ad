"""How the configurations of a plans file inherit from each other. nnU-Net's own class for that imports torch."""

from typing import Any


def ancestry(configurations: dict[str, Any], name: str) -> list[str]:
    """The name, its parent's, and so on."""
    line = [name]
    while (parent := configurations[line[-1]].get("inherits_from")) in configurations and parent not in line:
        line.append(parent)
    return line


def resolved(configurations: dict[str, Any], name: str) -> dict[str, Any]:
    """With all that it inherits. A child's value replaces its parent's whole."""
    values: dict[str, Any] = {}
    for ancestor in reversed(ancestry(configurations, name)):
        values |= configurations[ancestor]
    return values
