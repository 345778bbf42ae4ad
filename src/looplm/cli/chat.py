"""`looplm chat`"""

import sys
from contextlib import nullcontext
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from looplm.cli.official_drafters import name_official_drafter
from looplm.cli.output import introduce, show
from looplm.cli.settings import JsonOption, Loading, ModelArgument, Sampling, text_input, with_settings
from looplm.util.errors import ContextFullError, LooplmError
lazy from looplm.cli.terminal.conversation import Conversation
lazy from looplm.cli.terminal.editor import using_keyboard
lazy from looplm.cli.terminal.markdown_view import answer_view
lazy from looplm.cli.terminal.session import Session
lazy from looplm.llm.sizes import MAX_CHARACTERS_PER_TOKEN

_QUESTION_HELP = "Answer this, and exit. Piped input is put before it, or is the question."


@with_settings
def chat(
    model: ModelArgument,
    sampling: Sampling,
    loading: Loading,
    question: Annotated[str | None, Argument(metavar="[QUESTION]", help=_QUESTION_HELP)] = None,
    system: Annotated[str, Option(help="A system message.", show_default=False)] = "",
    enable_thinking: Annotated[bool | None, Option(help="The chat template's thinking switch.")] = None,
    lines: Annotated[bool, Option("--lines", help="Take each line of stdin as a message or a command.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Chat, or answer one question.

    A full context drops the oldest turns, to leave the answer --max-tokens, or else a quarter of it (4,096 at most).

    /save writes JSON (format, version, messages), and overwrites only the file that this conversation came from or went
    to. History is private, in the user's state folder or the file $LOOPLM_HISTORY (empty for none), and omits pastes of
    over 4,000 characters.
    """
    if lines and question is not None:
        raise LooplmError("--lines takes its messages from stdin, so give no question")
    options: dict[str, Any] = asdict(sampling) | {"enable_thinking": enable_thinking}
    is_interactive = question is None and not lines and not _has_piped_input() and sys.stdin is not None
    with using_keyboard() if is_interactive else nullcontext():
        llm = loading.open(model)
        name_official_drafter(model, loading)
        if not is_interactive and not lines:
            messages = Conversation(system).asking(_whole_question(question, llm.spec.context))
            stream = llm.stream(messages, **options)
            introduce(model, llm)
            show(stream, as_json, answer_view())
            return
        session = Session(llm, system, options, as_json)
        introduce(model, llm)
        if is_interactive:
            session.run_on_keyboard()
            return
        for line in text_input():
            session.handle(line.rstrip("\n"))
            if session.is_over:
                return


def _has_piped_input() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def _whole_question(question: str | None, context: int) -> str:
    piped = ""
    if _has_piped_input() or question == "-":
        most = MAX_CHARACTERS_PER_TOKEN * context
        piped = text_input().read(most + 1)
        if len(piped) > most:
            raise ContextFullError(f"the piped input is longer than the model's context of {context} tokens")
        try:
            piped.encode()
        except UnicodeEncodeError:
            raise LooplmError("the piped input is not UTF-8 text") from None
    parts = [piped.strip("\n"), "" if question in (None, "-") else str(question)]
    whole = "\n\n".join(part for part in parts if part.strip())
    if not whole:
        raise LooplmError("the question is empty")
    return whole
