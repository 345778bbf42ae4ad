"""Prompts for timing. Nothing was tuned on them, and no fixture saw them in training."""

from looplm import LLM

PROMPTS = {
    "prose": (
        "The ferry had been gone an hour when Margaret found the letter under the lamp. She read it standing, with her "
        "wet cloak still about her shoulders, and then she called to her brother, who"
    ),
    "maths": [
        {
            "role": "user",
            "content": "A baker fills 14 trays with 18 rolls each. She sells two thirds of the rolls for $2 each and "
            "the rest for half that price. How much money does she take?",
        }
    ],
    "chat": [
        {
            "role": "user",
            "content": "My grandfather is coming to stay for a week in the winter, and he dislikes sitting still. "
            "What could we do together, and what should I get ready?",
        }
    ],
}


def prompt_ids(llm: LLM, kind: str) -> list[int]:
    prompt = PROMPTS[kind]
    return llm.tokenizer.encode(prompt) if isinstance(prompt, str) else llm.tokenizer.encode_chat(prompt)
