"""Real processes, on gloo over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed import scenarios

TWO_RANK_SCENARIOS = [
    "save_checkpoints",
    "check_trajectory_matches_single_process",
    "check_preconditioner_is_replicated_or_disabled",
    "check_gauss_newton_with_distributed_residuals",
    "check_unequal_shards",
    "check_ranks_agree_despite_local_faults",
    "check_process_group_validation",
    "check_fit_stops_on_all_ranks",
    "check_fit_weights_terms_by_sample_count",
    "check_bounds_match_single_process",
    "check_running_statistics_and_clamps",
    "check_full_and_flattened_state_dicts",
    "check_sharded_memory_and_message_sizes",
]


def launch_job(rank_count, output_directory, *names):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={rank_count}", *rendezvous]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    return subprocess.run(
        [*command, "-m", scenarios.__name__, output_directory, *names],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """Run all scenarios in one job, as startup takes longer than most of them."""
    output_directory = tmp_path_factory.mktemp("ranks")
    return output_directory, launch_job(2, output_directory, *TWO_RANK_SCENARIOS)


@pytest.mark.parametrize("name", TWO_RANK_SCENARIOS)
def test_scenario_on_two_ranks(two_ranks, name):
    _, job = two_ranks
    assert job.stdout.count(f"passed {name}") == 2, job.stderr


def test_checkpoints_of_two_ranks_resume_on_three(two_ranks):
    job = launch_job(3, two_ranks[0], "resume_checkpoints")
    assert job.stdout.count("passed resume_checkpoints") == 3, job.stderr


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_checkpoints_of_two_ranks_resume_in_single_process(two_ranks):
    scenarios.resume_checkpoints(two_ranks[0], "single")


@pytest.mark.parametrize(
    ("name", "message"), [("raise_on_one_rank", "not positive-definite"), ("exit_on_one_rank", "exitcode  : 7")]
)
def test_failure_of_one_rank_terminates_job(tmp_path, name, message):
    job = launch_job(2, tmp_path, name)
    assert job.returncode
    assert message in job.stderr
    assert "Timed out" not in job.stderr
