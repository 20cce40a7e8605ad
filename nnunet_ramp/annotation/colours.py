"""A structure has the same colour on every page and in every file."""

from collections.abc import Iterable, Sequence
from colorsys import hsv_to_rgb
from itertools import cycle

# Okabe and Ito's palette, which stays distinct under colour blindness.
_PALETTE = ("#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#f0e442", "#d55e00", "#0072b2")
_OF_UNIONS = ("#ff00ff", "#7fff00", "#8a5cff")


def structure_colours(structures: Sequence[str], unions: Iterable[str] = ()) -> dict[str, str]:
    """Each structure's colour, such as '#e69f00'. Unions have their own, so that none passes for one of its parts."""
    return _distinct(structures) | dict(zip(unions, cycle(_OF_UNIONS)))


def _distinct(structures: Sequence[str]) -> dict[str, str]:
    if len(structures) <= len(_PALETTE):
        return dict(zip(structures, _PALETTE, strict=False))
    # Steps of the golden ratio keep structures with neighbouring values far apart in hue.
    shares = (hsv_to_rgb(place * 0.618 % 1, (0.9, 0.55)[place % 2], 0.95) for place in range(len(structures)))
    return {
        name: "#" + bytes(round(255 * share) for share in rgb).hex()
        for name, rgb in zip(structures, shares, strict=True)
    }
