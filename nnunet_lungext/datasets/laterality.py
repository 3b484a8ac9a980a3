"""Detects labels that distinguish the left side from the right, which left-right mirroring would swap."""

import re
import unicodedata
from collections.abc import Mapping

# Each pattern matches one whole word of a label name. After English come the lobes (LUL, RML), then Latin and the
# Romance languages, then German and Dutch. An unseparated compound, such as `leftlung` or `llung`, is one word.
_LUNG_OR_LOBE = r"(lung|lobe)s?"
_LEFT = re.compile(
    rf"left.*|(?!.*cleft).*left|lt?({_LUNG_OR_LOBE})?|{_LUNG_OR_LOBE}lt?|lft|l[ul]?l|lingula"
    r"|sin|sinist(er|r[aou]m?)|sx|gauche|izq(uierd[ao])?|esquerd[ao]|li|link(s|e[rs]?)"
)
_RIGHT = re.compile(
    rf"right.*|(?!.*(b|up)right).*right|rt?({_LUNG_OR_LOBE})?|{_LUNG_OR_LOBE}rt?|rgt|r[uml]?l"
    r"|dex|dext(er|r[au]m?)|destr[ao]|dx|droite?|der(ech[ao])?|direit[ao]|re|recht(s|e[rs]?)"
)
# These also stand for radiotherapy (GTV_RT), a vertebra (L1), a reader (R1) and so on.
_AMBIGUOUS_WORDS = frozenset({"l", "r", "lt", "rt", "ll", "rl", "li", "re", "sin", "dex", "der", "sx", "dx"})
_CJK_SIDES = str.maketrans({"左": " left ", "右": " right "})


def has_lateral_labels(labels: Mapping[str, object]) -> bool:
    """Returns whether a label or region is defined by the side of the body that it lies on.

    One name suffices (`left_lung` alone, or `RUL`), since mirroring would move that label to the other side. An
    abbreviation with other meanings (`L`, `RT`) counts only beside the opposite side or in the name of a lung or lobe.

    Args:
        labels: The `labels` of `dataset.json`: label or region names, with their values.
    """
    sides = set()
    for words in map(_split_words, labels):
        names_lung = any(re.fullmatch(_LUNG_OR_LOBE, word) for word in words)
        for word in words:
            for side in (_LEFT, _RIGHT):
                if side.fullmatch(word):
                    if names_lung or word not in _AMBIGUOUS_WORDS:
                        return True
                    sides.add(side)
    return len(sides) == 2 or _has_affixed_pair(labels)


def _has_affixed_pair(labels: Mapping[str, object]) -> bool:
    """Returns whether two names differ only in an unseparated first or last L and R, as `GTVL` and `GTVR` do."""
    names = {name.casefold() for name in labels}
    return any(
        (name.startswith("l") and f"r{name[1:]}" in names) or (name.endswith("l") and f"{name[:-1]}r" in names)
        for name in names
    )


def _split_words(name: str) -> list[str]:
    """Returns `["lung", "l"]` for `Lung_L`, `LungL` and `lung (l)`."""
    spaced = unicodedata.normalize("NFKC", name).translate(_CJK_SIDES)
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", spaced)
    return re.findall(r"[^\W\d_]+", spaced.casefold())
