"""Every example and command in the manual runs, page by page and in order, on tiny models.

A page's blocks share one folder and one namespace, which starts with `analyses` and `interp`. A block with a
`title="NAME"` is a file, and a `text` block is output. Each call is validated as it is written, and then made smaller.
"""

import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import stand_ins
from browser import BROWSER
from paths import ROOT

import analyses
import interp
from analyses.cli import main
from analyses.declaration import Declaration, declarations
from analyses.reproduce.papers import PAPERS
from interp.loading import names
from interp.removal import recipes
from interp.results import page as report_page
from interp.results.figures import export

pytestmark = pytest.mark.slow

BLOCK = re.compile(r'^( *)```(\w*)(?: title="(.+?)")?\n(.*?)^\1```$', re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "notebooks/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCKS = {page.relative_to(ROOT).as_posix(): BLOCK.findall(page.read_text(encoding="utf-8")) for page in PAGES}
EXAMPLES = "\n".join(code for blocks in BLOCKS.values() for *_, code in blocks)

#: The commands that are not run, by how they start. A target or a script that one names must still exist.
NOT_RUN = {
    "pip install": "It would change the environment that the tests run in.",
    "make": "It installs into .venv first.",
    "python benchmarks/": "It measures real checkpoints, at their real size.",
    "python notebooks/execute.py": "It rewrites the notebooks. test_notebooks.py runs it on a notebook of its own.",
    "python my_script.py": "The script is the reader's own.",
}
#: These pages name GPT-2's layers and heads, so their models have as many. The others' have three layers.
DEEP = re.compile(r"\ba\d+\.h\d|\bL\d+H\d|\bm\d+\.n\d|layers?[= ]\[?\d|\(\d+, \d+\)[],:]|Plan\(|--plans|starts")
#: The pages whose figures go through the browser, which takes seconds to start. The others' are only laid out.
DRAWN = {"docs/guide.md"}
#: The pages that make their twins. In the others, a random LN-free model has the twin's name.
MAKE_TWINS = {"docs/twins.md", "docs/contributors/removal.md"}

AT_MOST = {"seeds": 1, "steps": 2, "permutations": 1, "epochs": 1, "random": 1}
TEXT, PAIRS = {"max_docs": 2, "max_tokens": 16}, {"max_docs": 6, "max_tokens": 32}  # Six IOI pairs are two groups.
OWN = {
    "benchmarks": {"max_tokens": None},
    "explore": {"max_tokens": 64},
    "norm_training": {"steps": 2, "learning_rates": 0.01, "batch_size": 2, "held_out_tokens": 64},
}
THEORY = {"width": 8, "depths": [1, 2], "seeds": 2}


def smaller(analysis, given):
    if analysis == "norm_placement" and given["models"] is None:
        return given | THEORY
    sizes = (PAIRS if "pairs" in given else TEXT) | OWN.get(analysis, {})
    sizes |= {name: min(given[name], most) for name, most in AT_MOST.items() if given.get(name)}
    if analysis == "layer_order" and not (given["starts"] or given["plans"]):
        sizes["starts"] = 0
    return given | {name: size for name, size in sizes.items() if name in given}


@pytest.fixture(autouse=True)
def _small_runs(monkeypatch):
    validated = Declaration.validated

    def validated_and_smaller(self, arguments):
        return validated(self, smaller(self.function.__name__, validated(self, arguments)))

    monkeypatch.setattr(Declaration, "validated", validated_and_smaller)
    # test_cli.py and test_reproduce.py run every section of the report and of the papers, and draw their figures.
    for declared in declarations().values():
        if declared.section and declared.section.place > 2:
            monkeypatch.setitem(vars(declared.function), "declaration", replace(declared, section=None))
    for name, paper in PAPERS.items():
        monkeypatch.setitem(PAPERS, name, replace(paper, sections=PAPERS["layer-order"].sections[-1:]))
    monkeypatch.setattr(report_page, "_figures", lambda *_: [])
    for kind in (recipes.Rebuild, recipes.FineTune):
        monkeypatch.setattr(kind, "scaled", lambda self, length, *_, to=kind.scaled: to(self, length, 12 * length, 1))
    for name, recipe in recipes.RECIPES.items():
        if recipe.distils:
            monkeypatch.setitem(recipes.RECIPES, name, replace(recipe, steps=2))
    monkeypatch.setattr(recipes, "CONTROL", replace(recipes.CONTROL, twin=recipes.recipe_named("ln-free")))


@pytest.fixture
def workplace(page, tmp_path, monkeypatch):
    """A folder with the reader's files, from which every name on the Hub opens a tiny model."""
    code = "\n".join(code for *_, code in BLOCKS[page])
    sizes = {"num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 48} if DEEP.search(code) else {}
    if neurons := re.findall(r"\bm\d+\.n(\d+)", code):
        sizes["n_inner"] = max(map(int, neurons)) + 1

    def download(name, revision=None, **_):
        folder = tmp_path / "hub" / f"{name}-{revision}"
        return folder if folder.exists() else stand_ins.checkpoint(f"{name}{revision}", folder, EXAMPLES, **sizes)

    async def lay_out(figures, _):
        for path, figure in figures.items():
            export.for_paper(figure, path.suffix[1:])
            path.touch()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(names, "snapshot_download", download)
    if page not in DRAWN or BROWSER is None:
        monkeypatch.setattr(export, "_render", lay_out)
    for folder in {"gpt2", *re.findall(r"\b(?:runs/[\w-]+|my-gpt2)", code)}:  # transformers reads a folder first, too.
        shutil.copytree(download("gpt2"), folder)
    if page not in MAKE_TWINS:
        shutil.copytree(download("gpt2_LNFree"), "gpt2:ln-free")
        shutil.copytree(download("gpt2-control"), "gpt2:control")
    stand_ins.write_files()


def run_command(line):
    words = shlex.split(line, comments=True)
    if words[:2] == ["accelerate", "launch"]:  # In one process. test_sharding.py starts two.
        program = words[words.index("--num_processes") + 2 :]
        words = ["normscope", *program[2:]] if program[:2] == ["-m", "analyses.cli"] else ["python", *program]
    if words[:2] == ["normscope", "reproduce"] and "--figures" not in words:
        words += ["--figures", "none"]
    if words[:1] == ["normscope"]:
        assert main(words[1:]) == 0, line
    elif words:
        assert " ".join(words).startswith(tuple(NOT_RUN)), f"Run this, or give the reason in NOT_RUN: {line}"
        if words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(encoding="utf-8"), line
        elif words[0] == "python" and "/" in words[1]:
            assert (ROOT / words[1]).is_file(), line


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if blocks])
def test_the_examples_run(page, monkeypatch):
    reader = ModuleType("reader")
    monkeypatch.setitem(sys.modules, "reader", reader)
    if page not in ("README.md", "docs/guide.md"):  # These two show their imports.
        vars(reader).update(analyses=analyses, interp=interp)
    for indent, language, file, indented in BLOCKS[page]:
        code = re.sub(f"(?m)^{indent}", "", indented)
        if file:
            Path(file).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(compile(code, page, "exec"), vars(reader))
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_command(line)
        else:
            assert language == "text", f"Mark this block as python, sh or text, or give it a file's title:\n{code}"
