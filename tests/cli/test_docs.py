"""The manual's commands and snippets, as they are written."""

import re
import shlex
from pathlib import Path

import pytest

from metaopt.cli.composing import CommandLine, explained, prepare

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TINY = (
    "trainer.updates=2 trainer.validation_tasks=1 evaluation.steps=3 evaluation.tasks=2 evaluation.tuning_tasks=1 "
    "evaluation.baselines=[sgd] device=cpu logger=none"
)
# A command that has one of these needs real data, an extra, a placeholder filled in, or minutes.
COSTLY = re.compile(r"omniglot|imagenet|hydra/|RUN\b|outputs/search|paper=\w+ budget=")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(script):
    lines = (shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines())
    return [words[1:] for words in lines if words[:1] in (["metaopt"], ["scripts/run"]) and words[1:]]


@pytest.mark.parametrize("name", ["tutorial", "generalising", "runs", "sweeps", "reproducing"])
def test_a_page_runs_from_top_to_bottom(name, metaopt, write_digits, monkeypatch, tmp_path):
    write_digits(tmp_path / "data")
    monkeypatch.setenv("METAOPT_DATA", str(tmp_path / "data"))
    monkeypatch.setattr("metaopt.reporting.plots.render", lambda folder: {})  # They cost more than the runs.
    for language, code in blocks(ROOT / f"docs/{name}.md"):
        if language == "yaml":  # Its first line names the file.
            Path(code.splitlines()[0].removeprefix("# ")).write_text(code)
        elif language == "python":
            exec(code, {})
        for words in commands(re.sub(r"seed=0[,\d]+", "seed=0", code)) if language == "sh" else ():
            if not COSTLY.search(shlex.join(words)):
                metaopt("", *words, *([] if words[0] == "report" else TINY.split()))
    assert any(Path("outputs").rglob("result.json"))


def test_the_configs_page_prints_the_keys_of_its_command(metaopt):
    (words,) = (words for _, code in blocks(ROOT / "docs/configs.md") for words in commands(code))
    assert "width: 40" in metaopt("", *words).out


@pytest.mark.parametrize("name", ["optimizers", "learned-optimizers"])
def test_a_pages_snippets_leave_a_trained_model(name):
    names = {}
    for language, code in blocks(ROOT / f"docs/{name}.md"):
        if language == "python":
            exec(re.sub(r"\b(updates|problems)=\d+", r"\1=2", code), names)
    assert names["optimizer"].state
    assert all(weight.isfinite().all() for weight in names["model"].parameters())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_keys_and_links_exist(page):
    prepare()
    for words in (words for language, code in blocks(page) if language == "sh" for words in commands(code)):
        line = CommandLine.parse(words[0], words[1:]) if words[0] in ("train", "evaluate", "compare") else None
        if line and not (line.flags or line.given & {"checkpoint", "resume", "suite"}):
            with explained(line):
                line.composed(line.overrides)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], target
