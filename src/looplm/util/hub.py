"""Settings of the Hugging Face client."""

lazy from huggingface_hub import constants

_LONGEST_WAIT = 7 * 24 * 3600  # seconds


def limit_timeouts() -> None:
    """Users of a mirror set decades to mean "no limit", and the client's HTTP library overflows past 24 days."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_WAIT)
