"""The manual's links and examples."""

import re
import shlex
import shutil
from pathlib import Path

import pydantic
import pytest
import typer

import megarun
from megarun.cli import app
from support.commands import run_megarun
from support.fixtures import LLAMA3, Fixture

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# These never end, take minutes or need more devices. Their own tests run them.
NOT_RUN_HERE = re.compile(r"\b(serve|server|bench|tp)\b|--ray|--config")
TEMPLATE = "{{ tools[0].function.name if tools }}{{ messages[-1].content }}"
INPUT_FILES = {
    "in.jsonl": '{"prompt": "Paris is"}\n',
    "book.txt": "The baker counts 12 yellow boats.\n",
    "steps.txt": "2 + 2 = 4 ки\n",
}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def command_lines(page):
    """The words that follow `megarun`, up to any redirection."""
    text = "".join(blocks(page, "sh", "console")).replace("\\\n", "")
    for line in re.findall(r"(?:^|^\$ |srun |-m )megarun (?:-- )?([^<\n]*)", text, re.MULTILINE):
        yield shlex.split(line, comments=True)


def runnable_lines(page):
    return [words for words in command_lines(page) if not NOT_RUN_HERE.search(" ".join(words))]


def links(page):
    return re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text())


def each_page_with(find):
    pages = [page for page in PAGES if list(find(page))]
    assert pages
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """Has a real checkpoint or file under each name that the examples use."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(LLAMA3.path / "iter_0000010", "runs/llama/iter_0005000")
    shutil.copytree(LLAMA3.folder / "tokenizer", "runs/llama/tokenizer")
    Path("runs/llama/tokenizer/chat_template.jinja").write_text(TEMPLATE)
    Path("models").mkdir()
    Path("tests").symlink_to(ROOT / "tests")
    for name, target in {
        "MODEL": "runs/llama",
        "model.nemo": Fixture("nemo1-gpt2b-tp2pp2").path,
        "runs/lora": Fixture("nemo2-llama32-lora").path,
        "models/llama-3.2-1b": Fixture("nemo2-llama32-tp2").path,
    }.items():
        Path(name).symlink_to(target)
    for name, text in INPUT_FILES.items():
        Path(name).write_text(text)


@each_page_with(links)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@each_page_with(command_lines)
def test_commands_name_real_flags(page):
    commands = typer.main.get_command(app).commands
    for name, *words in command_lines(page):
        known = {word for each in commands[name].params for word in each.opts + each.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= known


@pytest.mark.slow
@each_page_with(runnable_lines)
def test_commands_run(page, readers_folder):
    for words in runnable_lines(page):
        run = run_megarun(*words, stdin="What is the capital of France?\n")
        assert run.status == 0, (words, run.stderr)


def test_the_readme_shows_what_its_example_prints(readers_folder):
    readme = (ROOT / "README.md").read_text()
    command, shown = re.search(r"^\$ megarun (generate .*)\n(.*)", readme, re.MULTILINE).groups()
    assert run_megarun(*shlex.split(command)).stdout.strip() == shown.strip()


@pytest.mark.slow
def test_python_runs(readers_folder):
    examples = [code for page in PAGES for code in blocks(page, "python")]
    runnable = [code for code in examples if not NOT_RUN_HERE.search(code)]
    assert runnable
    with megarun.load("MODEL") as llm:
        for code in runnable:
            exec(code, {"llm": llm, "pydantic": pydantic, "weather": lambda city: "rain"})


def test_the_new_imports_of_the_migration_guide_work():
    changes = "".join(blocks(ROOT / "docs/migrating.md", "diff"))
    imports = re.findall(r"^\+(from megarun.*)", changes, re.MULTILINE)
    assert len(imports) >= 5
    exec("\n".join(imports), {})
