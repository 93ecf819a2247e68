"""Time Secant and its peers to equal loss, and write the tables and plots of docs/benchmarks.md."""

import argparse
import json
import logging
import math
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from benchmarks.full_batch.report import write_report
from benchmarks.harness.solvers import BASELINE, FIRST_ORDER, PEERS, SECANT_METHODS, list_applicable_peers
from benchmarks.harness.traces import BenchmarkCase, relax_target
from benchmarks.problems.suite import HELD_OUT, PINNS, PROBLEMS, TUNING


def measure_peer(case, peer, setting):
    """A peer gets the evaluations of the baseline, and no more than its time."""
    baseline = case.load_or_measure(BASELINE, PEERS[BASELINE][""])
    return case.load_or_measure(peer + setting, PEERS[peer][setting], seconds=float(baseline.seconds[-1]))


def select_best_run(problem, traces):
    """Return the name of the first run to reach the lowest final loss, as relaxed by `relax_target`."""
    target = relax_target(problem, min(trace.losses[-1] for trace in traces.values()))
    seconds_to_target = {
        name: trace.seconds[trace.find_first_index(target)]
        for name, trace in traces.items()
        if trace.losses[-1] <= target
    }
    return min(seconds_to_target, key=seconds_to_target.get)


def search_setting(case, peer):
    """In float32 from seed 0, try the peer's settings until both neighbours of the best one have been tried."""
    case, settings = replace(case, dtype="float32", seed=0), list(PEERS[peer])
    best, traces = len(settings) // 2, {}
    while untried := [name for name in settings[max(best - 1, 0) : best + 2] if name not in traces]:
        traces |= {name: measure_peer(case, peer, name) for name in untried}
        best = settings.index(select_best_run(case.problem, traces))
    return settings[best]


def load_or_search_setting(case, peer, path):
    """The search takes most of the benchmark's time, so its results are saved at `path`."""
    settings_by_problem = json.loads(path.read_text()) if path.exists() else {}
    if peer not in settings_by_problem.setdefault(case.problem, {}) and len(PEERS[peer]) > 1:
        settings_by_problem[case.problem][peer] = search_setting(case, peer)
        path.write_text(json.dumps(settings_by_problem, indent=1) + "\n")
    return settings_by_problem[case.problem].get(peer, "")


def measure_peers(case, peers, settings):
    """Seed 0 in float32 runs all peers, and later cases torch's L-BFGS, SOAP and the best peer so far.

    Seed 0 in float64 also runs all second-order peers.
    """
    if case.seed or case.dtype != "float32":
        earlier = measure_peers(replace(case, seed=0) if case.seed else replace(case, dtype="float32"), peers, settings)
        kept = {BASELINE, "SOAP", select_best_run(case.problem, earlier)} | (
            set() if case.seed else set(PEERS) - FIRST_ORDER
        )
        peers = [peer for peer in earlier if peer in kept]
    return {peer: measure_peer(case, peer, load_or_search_setting(case, peer, settings)) for peer in peers}


def run_case(case, options):
    peer_names = [peer for peer in list_applicable_peers(case.build_problem()) if peer in (BASELINE, *options.peers)]
    peers = measure_peers(case, peer_names, options.settings)
    # No ratio changes once a run has a lower loss than all peers.
    budget = {"seconds": float(peers[BASELINE].seconds[-1]), "target": min(t.losses[-1] for t in peers.values())}
    if case.problem in PINNS:
        budget["target_error"] = min(np.nanmin(trace.errors) for trace in peers.values())
    return peers | {
        name: case.load_or_measure(name, SECANT_METHODS[name], evaluations=math.inf, **budget)
        for name in options.methods
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__ + " An interrupted run resumes.")
    parser.add_argument(
        "--data", type=Path, required=True, help="directory with mnist/ and tabular/; see docs/benchmarks.md"
    )
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=[*TUNING, *HELD_OUT])
    parser.add_argument("--dtypes", nargs="+", choices=("float32", "float64"), default=["float32", "float64"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="in addition to torch's L-BFGS")
    parser.add_argument(
        "--methods",
        "--ours",
        nargs="*",
        choices=SECANT_METHODS,
        default=list(SECANT_METHODS),
        help="the tables need Auto",
    )
    settings = Path(__file__).with_name("peer_settings.json")
    parser.add_argument(
        "--settings", type=Path, default=settings, help="the peers' best settings; missing ones are added"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    threadpool_limits(1)
    logging.getLogger("torch_levenberg_marquardt").setLevel(logging.ERROR)  # it logs each singular matrix
    cases = [
        BenchmarkCase(problem, dtype, seed, options.data, options.out / "traces" / options.device, options.device)
        for seed, dtype, problem in product(range(options.seeds), options.dtypes, options.problems)
    ]
    results = {case: run_case(case, options) for case in tqdm(cases, unit="case")}
    if "Auto" in options.methods:
        print(write_report(results, options.methods, options.out))


if __name__ == "__main__":
    main()
