"""Prompts for timing. Nothing was tuned on them, and no fixture saw them in training."""

from looplm import LLM
from looplm.text.tokenizer import Tokenizer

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
    return encoded(llm.tokenizer, PROMPTS[kind])


def encoded(tokenizer: Tokenizer, prompt: str | list[dict]) -> list[int]:
    return tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(prompt)


_SUBJECTS = ("tides", "bread", "sorting a list", "the Roman calendar", "fractions", "a lost dog", "vaccines", "chess")
_ASKS = (
    "Explain {} to a child.",
    "Write a short story about {}.",
    "What do people often get wrong about {}?",
    "Write a Python function that has to do with {}.",
    "Set a word problem about {}, and solve it.",
    "Write an email to a friend about {}.",
)
FITTING = [ask.format(subject) for subject in _SUBJECTS for ask in _ASKS]  # a drafter learns from answers to these

EDITS = {  # requests whose answers mostly repeat the prompt
    "spelling": "Correct the spelling in this text, and give the whole text back.\n\n"
    "The libary will close at six on Fridays from next month, becuase the heating is being replaced. Books that are "
    "due on a Friday may be returned on the folowing Monday without a fine. The reading room on the first floor will "
    "stay open as usual, but the children's corner will move to the hall across the street untill the work is done. "
    "We are sorry for the noise, and we thank you for your patiense. If you have any questions, please ask at the "
    "front desk or write to the head librarian, who will anser within a week.",
    "code": "Rename the variable `total` to `amount` in this code, and give the whole code back.\n\n"
    "def invoice(items, tax_rate, discount=0):\n    total = 0\n    for name, price, count in items:\n"
    "        if count < 0:\n            raise ValueError(f'negative count for {name}')\n"
    "        total += price * count\n    if discount:\n        total -= total * discount / 100\n"
    "    tax = round(total * tax_rate, 2)\n    lines = [f'{name}: {count} x {price}' for name, price, count in items]\n"
    "    return {'lines': lines, 'net': total, 'tax': tax, 'gross': total + tax}",
    "names": "Replace Tom with Anna in this text, and give the whole text back.\n\n"
    "Tom left the house before dawn and walked down to the harbour, where the boats were already being loaded. The "
    "skipper asked Tom to check the nets, and then to fetch two barrels of ice from the shed. By the time the sun was "
    "up, they had passed the lighthouse and the wind had begun to rise. Tom had never been so far from the shore, and "
    "held the rail with both hands while the others laughed and drank their tea. At noon the first net came up full.",
}

# For many clients at once. The prose is continued as raw text, and the questions are asked in a chat.
PROSE = (
    "By the time the carrier's cart reached the top of the hill, the snow had begun again, and",
    "Nobody in the village could remember who had planted the pear tree, but",
    "The captain folded the chart, looked once more at the glass, and said to the mate,",
)
QUESTIONS = (
    "A train leaves with 240 passengers. A quarter get off and 35 get on. How many are aboard now?",
    "What should I cook for six friends when the oven is broken?",
    "Nina saves $15 a week for 8 weeks and then spends a third of it. How much is left?",
    "My neighbour's dog barks all night. How can I raise it politely?",
    "A field is 30 metres by 45. Fencing costs $7 a metre. What does it cost to fence the field?",
)
