"""The docs' Python runs, their links lead somewhere, and all that is public is in them."""

import doctest
import inspect
import re
import runpy
import textwrap

import pytest
import snippets
import torch
import torch.distributed as dist
from parity import import_peer

import rlguard


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def trainers_variables(page_name):
    """What a snippet takes for granted."""
    model, weights = torch.nn.Linear(5, 3), torch.randn(9, requires_grad=True)
    length = 7 if page_name == "vocabulary.md" else 6
    return {
        "torch": torch,
        "rlguard": rlguard,
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "inputs": torch.randn(4, 5),
        "weights": weights,
        "direction": torch.randn(9),
        "logits": torch.randn(8, length, 9) * weights,
        "input_ids": torch.randint(9, (8, 7)),
        "tokens": torch.randint(9, (8, 6)),
        "log_probs": torch.randn(8, 6, requires_grad=True),
        "old_log_probs": torch.randn(8, 6),
        "rollout_log_probs": torch.randn(8, 6),
        "advantages": torch.randn(8, 6),
        "rewards": torch.rand(8),
        "mask": torch.rand(8, 6) < 0.8,
    }


def programs():
    """By page: of today's docs, and of the released ones."""
    pages = [(page.name, "", page.read_text()) for page in snippets.PAGES]
    released = (snippets.ROOT / "tests/python/released_programs.md").read_text().split("\n## ")
    pages += [(text.split()[0], "released ", text) for text in released[1:]]
    return [
        pytest.param(name, blocks, id=prefix + name)
        for name, prefix, text in pages
        if (blocks := snippets.blocks_in(text, "python"))
    ]


@pytest.mark.parametrize(("page", "blocks"), programs())
def test_the_python_of_a_page_runs(page, blocks, one_rank, tmp_path, capsys):
    variables = trainers_variables(page) | {"folder": tmp_path}
    for code in blocks:
        for peer in re.findall(r"from (?:rlguard\.)?(trl|transformers|stable_baselines3) ", code):
            import_peer(peer)
        exec(code, variables)
    if page == "python.md":
        released = "policy_loss: old_log_probs[3, 5] is nan; 1 of 96 kept positions skipped\n"
        shown = snippets.marked("output: step.py")
        is_current = snippets.marked("file: step.py") in blocks
        assert capsys.readouterr().out == (
            shown if is_current else f"{released}Sentinel: ok at step 0\n"
        )
    assert all(p.isfinite().all() for p in variables["model"].parameters())


@pytest.mark.parametrize(
    "page", [x for x in snippets.PAGES if snippets.blocks(x, "pycon")], ids=lambda page: page.name
)
def test_the_examples_of_a_page_print_what_they_show(page):
    text, names = "\n".join(snippets.blocks(page, "pycon")), {"torch": torch, "rlguard": rlguard}
    examples = doctest.DocTestParser().get_doctest(text, names, page.name, None, None)
    assert doctest.DocTestRunner().run(examples) == (0, text.count(">>> "))


def test_the_report_in_the_docs_is_the_real_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(snippets.marked("file: explain.py"))
    runpy.run_path("train.py")
    assert capsys.readouterr().out == snippets.marked("output: explain.py")


@pytest.mark.parametrize("page", snippets.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#: ]+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target


def test_every_call_has_a_docstring_and_is_in_the_docs():
    text = "".join(page.read_text() for page in snippets.PAGES)
    for name in rlguard.__all__:
        public = getattr(rlguard, name)
        assert inspect.getdoc(public), name
        assert inspect.isclass(public) or name in text, name


def test_the_docs_show_the_real_example_and_declaration():
    for name in ("huber.h", "huber.cpp"):
        assert (
            snippets.marked(f"file: {name}")
            == (snippets.ROOT / "examples/custom_loss" / name).read_text()
        )
    (shown,) = snippets.blocks(snippets.ROOT / "docs/architecture.md", "text")
    assert (
        textwrap.indent(shown, "    ") in (snippets.ROOT / "codegen/families/losses.py").read_text()
    )
