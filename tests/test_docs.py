"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import looplm

ROOT = Path(__file__).parent.parent


def examples(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)
    assert found
    return found


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md", "docs/designs.md", "docs/inspecting.md"])
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in examples(page, "python"):
        exec(code, {})


def test_the_design_file(tmp_path):
    (tmp_path / "a.toml").write_text(examples("docs/designs.md", "toml")[0])
    assert looplm.LLM(looplm.build(tmp_path / "a.toml")).generate([[1]], max_tokens=2)[0].loops == [3, 3]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
