"""The `secant` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

# For each experiment: its description, and (trials, iterations) by default and with --quick.
_EXPERIMENTS = {
    "levy": ("Figure 1: nine methods train 5-50-1 on the Levy function", (30, 10_000), (4, 2500)),
    "mnist-mlp": ("Figure 2: nine methods train 784-100-50-10 on MNIST", (5, 2000), (1, 500)),
    "lenet": ("Figure 3: nine methods train LeNet-5 on MNIST", (3, 1000), (1, 100)),
}


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, but is {text!r}")
    return int(text)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="secant", description="Quasi-Newton optimizers for PyTorch.")
    commands = parser.add_subparsers(required=True, dest="command")
    reproduce = commands.add_parser("reproduce", help="run one of the paper's experiments")
    experiments = reproduce.add_subparsers(required=True, dest="experiment")
    for name, (summary, default_size, quick_size) in _EXPERIMENTS.items():
        command = experiments.add_parser(name, help=summary, description=f"{summary}. Run it again to resume.")
        sizes = "trials × iterations: {} × {:,}, not {} × {:,}".format(*quick_size, *default_size)
        command.add_argument("--quick", action="store_true", help=sizes)
        command.add_argument("--out", type=Path, default=f"results/{name}", metavar="DIR", help="default: %(default)s")
        command.add_argument("--trials", type=parse_positive_integer, metavar="N", help="trials per method")
        command.add_argument("--iterations", type=parse_positive_integer, metavar="N", help="iterations per trial")
        if name == "levy":
            command.add_argument(
                "--scaling",
                choices=("range", "standard"),
                default="range",
                help="inputs and targets in [-1, 1] (the default), or raw inputs and standardised targets",
            )
        else:
            command.add_argument("--data", type=Path, metavar="DIR", help="MNIST's IDX files; default: download them")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _build_parser()
    options = parser.parse_args(arguments)
    try:
        from secant.paper import levy, mnist, mnist_files
    except ModuleNotFoundError as error:
        parser.exit(1, f"secant: {error.name} is missing. Install the paper extra: pip install '.[paper]'\n")
    _, default_size, quick_size = _EXPERIMENTS[options.experiment]
    trials, iterations = quick_size if options.quick else default_size
    sizes = options.trials or trials, options.iterations or iterations
    try:
        if options.experiment == "levy":
            print(levy.run_experiment(options.out, *sizes, options.scaling))
        else:
            print(mnist.run_experiment(options.experiment, options.out, *sizes, options.data))
    except KeyboardInterrupt:
        parser.exit(130, "\nsecant: interrupted. The finished trials are kept; the same command resumes.\n")
    except mnist_files.DataError as error:
        parser.exit(1, f"secant: {error}\n")
    except OSError as error:
        parser.exit(1, f"secant: cannot use {options.out} for the results: {error}\n")
    print(f"The plots and CSV files are in {options.out}")
