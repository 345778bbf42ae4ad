"""What looplm raises and warns about, and the commonest check."""


class LooplmError(ValueError):
    """Bad input. The message is one line that names the cause."""


class ContextFullError(LooplmError):
    """A request has more tokens than the model's context, or the memory for it, holds. A shorter one may do."""

    def __init__(self, message: str, context: int | None = None, tokens: int | None = None) -> None:
        super().__init__(message)
        self.context = context  # None if it is the memory that is full
        self.tokens = tokens  # of the prompt, if they were counted


class LooplmWarning(UserWarning):
    """Something that runs, but may not be what was meant."""


def check_count(name: str, value: object, least: int = 1, most: int = 1 << 24, *, required: bool = False) -> None:
    """None counts as left out, unless the value is `required`."""
    if value is None and not required:
        return
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise LooplmError(f"{name} must be a whole number from {least} to {most}, not {value!r:.40}")
