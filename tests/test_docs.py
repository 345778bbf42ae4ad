"""The manual's examples run, its links lead somewhere, and its reference is up to date."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer
from support import folder

import looplm
from benchmarks.serve.client import serving
from docs import make_reference
from looplm.cli import app
from looplm.experiments.variants import read_experiment
from looplm.train.recipe import read_recipe

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_MORE = ("gsm8k", "--measure", "--plot", "--task")  # a hub's data set, or minutes
SHORTER = {
    "train": ["--steps", "1", "--batch", "1", "--no-sample"],
    "eval": ["--limit", "1"],
    "generate": ["--max-tokens", "1"],
}


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def commands(page):
    """The arguments of each `looplm` command, whatever starts it."""
    lines = "".join(examples(page, "sh")).replace("\\\n", " ").splitlines()
    found = (re.search(r"(?:^|&& |-m )looplm (.*?)(?: [<>|] .*)?$", line) for line in lines)
    return [shlex.split(each[1], comments=True) for each in found if each]


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """With the files that the manual names. A folder that has a hub model's name stands for it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("looplm.train.logs.Logs.plot", lambda self: None)
    Path("books").mkdir()
    for name in ("book.txt", "books/a.txt"):
        Path(name).write_text((ROOT / "LICENSE").read_text()[:3000])
    Path("chats.jsonl").write_text(json.dumps({"question": "Who?", "answer": "The licensor."}))
    plain = looplm.build("vanilla", size=1, shape={"core": 4}, vocab_size=4096)
    plain.companions = looplm.load("demo").companions
    plain.save("HuggingFaceTB/SmolLM2-135M-Instruct")
    Path("Nanbeige").mkdir()
    Path("Nanbeige/Nanbeige4.2-3B").symlink_to(folder("trained-nanbeige"))
    Path("MODEL").symlink_to(folder("trained-ouro"))


@pytest.mark.parametrize(
    "page",
    [
        f"docs/{name}.md"
        for name in (
            "usage",
            "models",
            "designs",
            "inspecting",
            "data",
            "training",
            "converting",
            "evaluation",
            "tuning",
            "solving",
            "exporting",
        )
    ],
)
def test_python_examples(page, readers_folder):
    runnable = [code for code in examples(page, "python") if not any(word in code for word in NEEDS_MORE)]
    assert runnable
    for code in runnable:
        exec(code.replace("steps=300", "steps=1, batch=1").replace('Loss("book.txt")', 'Loss("book.txt", 32, 1)'), {})


def test_the_servers_client(capsys):
    with serving("demo", "--threads", 1) as server:
        exec(examples("docs/serving.md", "python")[0].replace("http://127.0.0.1:8000", server.url), {})
    assert 1 <= float(capsys.readouterr().out.split()[-1]) <= 4  # the mean depth


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_every_command_has_the_options_that_it_is_shown_with(page):
    for name, *arguments in commands(page):
        typer.main.get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.parametrize(
    "page", ["tutorial", "training", "converting", "exporting", "planning", "inspecting", "evaluation"]
)
def test_commands_run_in_the_order_shown(page, readers_folder):
    slow = {"chat", "serve", "--kv", "recipes/ouro.toml", "--shard", *NEEDS_MORE}
    runnable = [arguments for arguments in commands(f"docs/{page}.md") if slow.isdisjoint(arguments)]
    assert runnable
    for arguments in runnable:
        assert not app(arguments + SHORTER.get(arguments[0], []), standalone_mode=False)


def test_the_design_file_and_the_recipe(tmp_path):
    (tmp_path / "a.toml").write_text(examples("docs/designs.md", "toml")[0])
    assert looplm.LLM(looplm.build(tmp_path / "a.toml")).generate([[1]], max_tokens=2)[0].loops == [3, 3]
    (tmp_path / "a.toml").write_text(examples("docs/training.md", "toml")[0])
    assert [stage.steps for stage in read_recipe(tmp_path / "a.toml", {}).stages] == [100, 50]


def test_the_recipe_with_variants(readers_folder):
    Path("test.txt").symlink_to("book.txt")
    Path("a.toml").write_text(examples("docs/experiments.md", "toml")[0])
    experiment = read_experiment("a.toml", {"data": "books/"}, None)
    assert len(experiment.variants) == 6  # two rates, each at two depths and once for longer


def test_the_reference_is_that_of_the_help_and_the_types():
    assert make_reference.PAGE.read_text("utf-8") == make_reference.page(), "run python docs/make_reference.py"


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\((docs/[\w-]+\.md)", (ROOT / "README.md").read_text("utf-8"))
    assert {ROOT / each for each in linked} == set(ROOT.glob("docs/*.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    """A link to a heading needs that heading."""
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], file
