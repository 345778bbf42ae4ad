"""The tags that give a turn its structure. Checkpoints differ on whether they count as special tokens."""

THINK_START = "<think>"
THINK_END = "</think>"
THINK_TAGS = (THINK_START, THINK_END)
CALL_TAGS = ("<tool_call>", "</tool_call>")
RESPONSE_TAGS = ("<tool_response>", "</tool_response>")
MODEL_TAGS = THINK_TAGS + CALL_TAGS  # those that the model writes
PYTHON_TAG = "<|python_tag|>"  # where a call is bare JSON, models often put this before it
MESSAGE_TAGS = (  # see typed_messages.py
    "<|message_model|>",
    "<|content_thinking|>",
    "<|content_text|>",
    "<|content_invoke_tool_json|>",
    "<|end_message|>",
    "<|content_model_end_sampling|>",
)
