"""`looplm serve`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from looplm.cli.official_drafters import name_official_drafter
from looplm.cli.output import introduce, note
from looplm.cli.settings import AdaptiveContrastOption, ContrastOption, Loading, ModelArgument, with_settings
from looplm.serve.settings import API_KEY_VARIABLE, Settings
lazy from looplm.serve.process import run


@with_settings
def serve(
    model: ModelArgument,
    loading: Loading,
    host: Annotated[str, Option(help="Any but a loopback address needs --api-key or --no-auth.")] = Settings.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = Settings.port,
    api_key: Annotated[str | None, Option(envvar=API_KEY_VARIABLE, help="The key that clients must send.")] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Serve other machines without a key.")] = False,
    allow_host: Annotated[list[str] | None, Option(help="Another name for this server. May be repeated.")] = None,
    allow_origin: Annotated[list[str] | None, Option(help="A site whose pages may call it. May be repeated.")] = None,
    name: Annotated[str | None, Option(help="The model's name, which requests must then give.")] = None,
    max_queue: Annotated[int, Option(min=1, help="The most answers running or waiting.")] = Settings.max_queue,
    max_loops: Annotated[int | None, Option(min=1, help="By default four times the trained depth.")] = None,
    loops: Annotated[int | None, Option(help="The depth. It and the sampling options are only defaults.")] = None,
    exit_threshold: Annotated[float | None, Option(help="Let tokens leave the loop early. Changes the output.")] = None,
    contrast: ContrastOption = None,
    adaptive_contrast: AdaptiveContrastOption = False,
    temperature: Annotated[float | None, Option(help="By default the checkpoint's.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="By default 16, or 4096 in a chat.")] = None,
    append_system: Annotated[
        bool, Option("--append-system", help="Put system messages after the template's own, not in its place.")
    ] = False,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page. Prints the URL once it is ready.

    A body must be UTF-8, and arrive within 60 s (408). It may have 8 MiB, 100,000 arrays and objects, 500,000 strings
    and 2,000,000 values (413).

    A request may have 128 levels of nesting, 10,000 messages, 512 tools, 20 top_logprobs, 128 choices with 4,000,000
    prompt tokens in all, and 4,000,000 log probabilities. An enforced schema may have about 500 kB, 20,000 objects, and
    a multipleOf of 100,000 without its decimal point (400).

    Requests in progress may hold 64 MiB in all, beyond 64 KiB each (429). A stream that is not read for 2 s gives up
    its place, and after 60 s is closed. Tokens are counted up to the context or 200,000, whichever is more.

    SIGTERM or Ctrl-C lets requests finish, gives stalled readers 10 s, and exits with 0. A second one ends it at once.
    In the log, a client that left early has the status 499, or finish=cancelled.
    """
    defaults = {"loops": loops, "exit_threshold": exit_threshold, "temperature": temperature, "max_tokens": max_tokens}
    defaults |= {"contrast": contrast, "adaptive_contrast": adaptive_contrast or None}
    folder = Path(model).expanduser()
    settings = Settings(
        name=name or (folder.resolve().name if folder.exists() else model),
        any_name=not name,
        host=host,
        port=port,
        api_key=api_key,
        no_auth=no_auth,
        allowed_hosts=tuple(allow_host or ()),
        allowed_origins=tuple(origin.rstrip("/").lower() for origin in allow_origin or ()),
        max_queue=max_queue,
        max_loops=max_loops,
        append_system=append_system,
        defaults={key: value for key, value in defaults.items() if value is not None},
    )

    def ready(url: str) -> None:
        introduce(model)
        name_official_drafter(model, loading)
        note(f"Serving {settings.name}: the API is under /v1, and a chat page at /. Ctrl-C ends it.")
        print(url, flush=True)

    run(lambda: loading.open(model), settings, ready, note)
