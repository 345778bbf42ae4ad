"""What looplm raises and warns about."""


class LooplmError(ValueError):
    """Bad input. The message is one line that names the cause."""


class ContextFullError(LooplmError):
    """A request has more tokens than the model's context holds. A shorter one may do."""


class LooplmWarning(UserWarning):
    """Something that runs, but may not be what was meant."""
