import csv
import math
import subprocess
import sys

import pytest
import torch

from secant.paper import levy
from secant.paper.cli import main


def test_levy_function_values():
    x = torch.tensor([[1.0] * 5, [0.5] * 5])
    assert levy.compute_levy(x).tolist() == pytest.approx([0, math.pi / 5 * (4 * 0.25 * 11 + 10 + 0.25)], abs=1e-5)


@pytest.mark.parametrize("scaling", levy.SCALINGS)
def test_analytic_gradient_matches_autograd(scaling):
    network = levy.Network(0, scaling)
    hidden_weight, output_weight, bias = network.parameters
    expected = (output_weight @ torch.sigmoid(hidden_weight @ network.inputs) + bias - network.targets).square().mean()
    assert sum(p.numel() for p in network.parameters) == 351
    torch.testing.assert_close(network.compute_gradient(), expected)
    torch.testing.assert_close([p.grad for p in network.parameters], torch.autograd.grad(expected, network.parameters))


def test_command_writes_results_and_resumes(tmp_path, capsys):
    command = ["reproduce", "levy", "--trials", "2", "--iterations", "20", "--out", str(tmp_path)]
    main(command)
    assert "L-MoSR1" in capsys.readouterr().out
    assert {path.name for path in tmp_path.glob("*.png")} == {
        f"levy_{x}.png" for x in ("iterations", "evaluations", "seconds")
    }
    summary = {row["method"]: row for row in csv.DictReader((tmp_path / "levy_summary.csv").read_text().splitlines())}
    assert list(summary) == list(levy.METHODS)
    assert float(summary["L-SR1-N"]["evaluations"]) > float(summary["L-MoSR1"]["evaluations"]) == 21
    assert float(summary["L-BFGS"]["mean_error"]) < float(summary["GD"]["mean_error"])

    missing, truncated, empty, *intact = tmp_path.glob("trials/*/*.npz")
    missing.rename(missing.with_suffix(".part"))
    truncated.write_bytes(truncated.read_bytes()[:200])
    empty.write_bytes(b"")
    times = [path.stat().st_mtime_ns for path in intact]
    main(command)
    assert all(path.stat().st_size > 200 for path in (missing, truncated, empty))
    assert [path.stat().st_mtime_ns for path in intact] == times


def test_invalid_arguments_exit_with_message(tmp_path, capsys):
    (tmp_path / "file").touch()
    for arguments, message in [
        (["--trials", "0"], "positive integer"),
        (["--out", str(tmp_path / "file")], "cannot use"),
    ]:
        with pytest.raises(SystemExit):
            main(["reproduce", "levy", *arguments])
        assert message in capsys.readouterr().err


def test_import_secant_does_not_import_experiments():
    code = "import secant, sys; sys.exit(any(name in sys.modules for name in ('secant.paper', 'matplotlib', 'joblib')))"
    subprocess.run([sys.executable, "-c", code], check=True)
