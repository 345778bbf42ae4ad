"""`LLM`, its options and its results: all that Python, the commands and the server share."""

lazy from looplm.llm.llm import LLM, Messages, Prompt

__all__ = ["LLM", "Messages", "Prompt"]
