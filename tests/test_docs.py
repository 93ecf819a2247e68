"""The code in the README, the docs and the examples runs."""

import math
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
BLOCKS = [
    pytest.param(code, id=page.name)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]
BURGERS = str(ROOT / "examples" / "burgers.py")


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("code", BLOCKS)
def test_code_block_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert " in code
    exec(code, {})
    pyplot.close("all")


def test_api_page_is_current():
    expected = runpy.run_path(ROOT / "docs" / "build_api.py")["page"]()
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == expected


def test_burgers_reference_solves_equation():
    example = runpy.run_path(BURGERS)
    problem = example["Burgers"]()
    problem.compute_u = example["compute_exact_solution"]
    points = problem.sample_uniform(200)
    assert problem.compute_residual(points).abs().max() < 1e-7
    start = points * torch.tensor([1, 0])
    torch.testing.assert_close(problem.compute_u(start), -torch.sin(math.pi * start[:, 0]))


def test_burgers_example_writes_plot(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["burgers.py", "--minutes", "0.005", "--plot", str(tmp_path / "plot.png")])
    runpy.run_path(BURGERS, run_name="__main__")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
