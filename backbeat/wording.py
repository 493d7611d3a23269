"""Phrases that messages for people share."""

from collections.abc import Iterable, Sequence


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to an error, naming the nearest choice; empty when none is near."""
    from difflib import get_close_matches

    nearest = get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def counted(amount: int, noun: str) -> str:
    """Such as "1 job" or "2,000 jobs"."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def cause_of(error: BaseException) -> str:
    """An error's text as part of a sentence: never empty, and with no full stop."""
    return str(error).rstrip(".") or type(error).__name__


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r:.100}")
