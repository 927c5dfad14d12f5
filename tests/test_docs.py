"""The commands, Python blocks, signatures and links in the README and docs/ match the code."""

import ast
import inspect
import re
import shlex
import shutil
from functools import partial
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from maskrt.cli import cli
from support.docs_workspace import PRESET_BUNDLES, write_workspace

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from importing Ray Serve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)

# A command or block that matches one of these patterns is parsed but not run, for that reason.
PARSE_ONLY = {
    r'^build |--device cuda|device="cuda"': "It needs a GPU.",
    r"^doctor": "Its exit status depends on the machine's GPU libraries.",
    r"^serve\b": "The server never exits.",
    r"--ray": "It starts or joins a Ray cluster.",
    r"^segment 0 ": "It needs a camera.",
    r"^fit mdnn": "It downloads a trunk, and trains for minutes to hours.",
    r"^fit (?!.*--annotations)": "It downloads the Segment Anything Model.",
    r"^fit .*coco/train|-o coco/": "It reproduces a pretrained head from the COCO data set.",
    r"^export fitted": "Its input comes from a `fit` command that is not run.",
    r"^export --dsn": "It needs checkpoints of two full-size networks.",
    r"torch\.onnx\.export": "It needs the reader's torchvision model.",
}
# Appended to the commands that are run, to keep them short.
QUICK_OPTIONS = {
    "bench": ["--runs", "5", "--warmup", "0", "--no-cold-start"],
    "fit": ["--epochs", "1"],
}
# The tracing example calls the reader's own model.
READER_NAMES = {"images": [1, 2]} | dict.fromkeys(
    ["preprocess", "backbone", "head", "postprocess"], abs
)


def parse_markdown(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def find_inline_tokens(page, *types):
    children = (child for token in parse_markdown(page) for child in token.children or ())
    return [child for child in children if child.type in types]


def find_examples(page):
    """In order: each Python block as a string, and each maskrt command as a list of arguments."""
    for token in parse_markdown(page):
        if token.type == "fence" and token.info == "python":
            yield token.content
        elif token.type == "fence" and token.info == "sh":
            for line in re.split(r"\n|&&", token.content.replace("\\\n", " ")):
                words = shlex.split(line, comments=True)
                if "maskrt" in words and (words[0] == "maskrt" or words[:2] == ["docker", "run"]):
                    yield words[words.index("maskrt") + 1 :]
                elif words[:1] == ["python"] and words[1].endswith(".py"):
                    assert (ROOT / words[1]).is_file()


def match_parse_only_patterns(example):
    text = example if isinstance(example, str) else " ".join(example)
    return {pattern for pattern in PARSE_ONLY if re.search(pattern, text)}


def check_python_calls(source):
    """Resolve the block's maskrt imports, and bind each call of one to its real signature."""
    tree = ast.parse(source)
    names = {"maskrt": "maskrt"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("maskrt"):
            names |= {alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            first, dot, rest = ast.unparse(node.func).partition(".")
            if first in names and "(" not in rest:
                signature = inspect.signature(resolve_public_name(names[first] + dot + rest))
                signature.bind(*node.args, **{keyword.arg: None for keyword in node.keywords})


def resolve_public_name(name):
    if name.startswith("maskrt.serving.deployment"):
        pytest.importorskip("ray")
    # The function `nms` has the same dotted name as its module.
    return resolve_name(name.replace("maskrt.kernels.", "maskrt.kernels:"))


def adapt_command(arguments):
    """Use tiny bundles in place of the presets, and few iterations."""
    if arguments[0] == "segment" and "-m" not in arguments:
        arguments = [*arguments, "-m", "mdnn"]
    if arguments[0] == "fit":
        pytest.importorskip("torch")
    if "--saved" not in arguments:
        arguments = arguments + QUICK_OPTIONS.get(arguments[0], [])
    # With this flag, the exit status would depend on the machine's load.
    return [PRESET_BUNDLES.get(word, word) for word in arguments if word != "--fail-on-regression"]


def adapt_python(source):
    for preset, bundle in PRESET_BUNDLES.items():
        source = source.replace(f'"{preset}"', f'"{bundle}"')
    return source.replace("maskrt.bench(", "partial(maskrt.bench, runs=5, cold_start=False)(")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return write_workspace(tmp_path_factory.mktemp("workspace"))


@for_each_page
def test_examples_parse(page):
    for example in find_examples(page):
        if isinstance(example, str):
            check_python_calls(example)
        else:
            cli.commands[example[0]].make_context(example[0], example[1:])


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if not all(map(match_parse_only_patterns, find_examples(page)))],
    ids=lambda page: page.stem,
)
def test_examples_run(page, workspace, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "workspace"))
    for example in find_examples(page):
        if match_parse_only_patterns(example):
            continue
        if isinstance(example, str):
            namespace = READER_NAMES | {"partial": partial}
            exec(compile(adapt_python(example), page.name, "exec"), namespace)
            continue
        run_cli(*adapt_command(example))
        for option, value in pairwise(example):
            if option in ("-o", "--json", "--html"):
                assert Path(value).exists()


def test_every_parse_only_pattern_is_needed():
    examples = [example for page in PAGES for example in find_examples(page)]
    assert set().union(*map(match_parse_only_patterns, examples)) == set(PARSE_ONLY)


@for_each_page
def test_options_in_prose_exist(page):
    options = {
        name: {option for item in command.params for option in item.opts + item.secondary_opts}
        for name, command in cli.commands.items()
    }
    all_options = set().union(*options.values(), ["--help", "--user"])  # --user is Docker's
    for token in find_inline_tokens(page, "code_inline"):
        words = token.content.removeprefix("maskrt ").split() or [""]
        if words[0] in options or words[0].startswith("--"):
            used = {word for word in words if re.fullmatch(r"--?[a-z][a-z-]*", word)}
            assert used <= options.get(words[0], all_options), token.content


def find_anchors(page):
    """The anchors that GitHub gives the page's headings."""
    pairs = pairwise(parse_markdown(page))
    titles = [inline.content for token, inline in pairs if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@for_each_page
def test_relative_links_resolve(page):
    for token in find_inline_tokens(page, "link_open", "image"):
        url = urlsplit(token.attrs.get("href") or token.attrs["src"])
        if not url.scheme:
            target = page.parent / url.path if url.path else page
            assert target.exists(), url.path
            assert not url.fragment or url.fragment in find_anchors(target), url.geturl()


def test_readme_lists_every_page():
    links = {token.attrs["href"] for token in find_inline_tokens(PAGES[0], "link_open")}
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= links


def find_reference_entries():
    """(owner, entry) for the first column of each table under a heading such as `maskrt.Model`."""
    for name in "api.md", "kernels.md":
        owner = None
        for line in (ROOT / "docs" / name).read_text("utf-8").splitlines():
            if line.startswith("#"):
                owner = (match := re.fullmatch(r"#+ `(maskrt[\w.]*)`", line)) and match[1]
            elif owner and line.startswith("| `"):
                yield from ((owner, entry) for entry in re.findall("`(.+?)`", line.split("|")[1]))


def format_parameters(function):
    signature = inspect.signature(function)
    parameters = [item for item in signature.parameters.values() if item.name != "self"]
    parameters = [item.replace(annotation=item.empty) for item in parameters]
    return str(inspect.Signature(parameters)).replace("'", '"')


@pytest.mark.parametrize(("owner", "entry"), list(find_reference_entries()))
def test_reference_entry_matches_the_code(owner, entry):
    name, parenthesis, parameters = entry.partition("(")
    if not parenthesis:
        parent = resolve_name(owner)
        assert hasattr(parent, name) or name in parent.__annotations__
        return
    actual = format_parameters(resolve_public_name(f"{owner}.{name}"))
    if parameters.endswith(", ...)"):
        assert actual.startswith("(" + parameters.removesuffix("...)"))
    else:
        assert actual == "(" + parameters


@pytest.mark.parametrize("module", ["maskrt", "maskrt.kernels"])
def test_reference_lists_every_exported_name(module):
    entries = [entry for owner, entry in find_reference_entries() if owner == module]
    assert {entry.partition("(")[0] for entry in entries} == set(resolve_name(module).__all__)
