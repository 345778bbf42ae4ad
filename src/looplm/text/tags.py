"""The tags that give a turn its structure. Checkpoints differ on whether they count as special tokens."""

THINK_TAGS = ("<think>", "</think>")
CALL_TAGS = ("<tool_call>", "</tool_call>")
RESPONSE_TAGS = ("<tool_response>", "</tool_response>")
MODEL_TAGS = THINK_TAGS + CALL_TAGS  # those that the model writes
