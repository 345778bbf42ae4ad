"""What looplm raises and warns about."""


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
