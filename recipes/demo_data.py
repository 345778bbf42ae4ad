"""Gathers the data for `demo.toml`.

    python recipes/demo_data.py BOOKS GSM8K/train.jsonl
    looplm train recipes/demo.toml --out run

BOOKS is a folder of novels as plain text. Alice is left out, and so is GSM8K's test set, so that both can judge.
"""

import json
import re
import shutil
import sys
from pathlib import Path

books, problems = map(Path, sys.argv[1:])
prose = Path("demo-data/prose")
prose.mkdir(parents=True)
for book in books.glob("*.txt"):
    if "alice" not in book.name.lower():
        shutil.copyfile(book, prose / book.name)

with problems.open(encoding="utf-8") as lines, Path("demo-data/chats.jsonl").open("w", encoding="utf-8") as chats:
    for problem in map(json.loads, lines):
        working, answer = re.sub(r"<<.*?>>", "", problem["answer"]).split("\n#### ")
        reply = {"role": "assistant", "reasoning_content": working, "content": f"The answer is {answer}."}
        print(json.dumps({"messages": [{"role": "user", "content": problem["question"]}, reply]}), file=chats)
