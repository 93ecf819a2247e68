"""Ctrl-C reaches the whole process group, also a DataLoader worker that is still starting."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing.util, os, signal, sys

def interrupt_worker(*_):
    os.kill(os.getpid(), signal.SIGINT)
    os.kill(int(os.environ["TRAINER_PID"]), signal.SIGINT)

if multiprocessing.current_process().name != "MainProcess":  # the worker imports this module
    interrupt_worker()

if __name__ == "__main__":
    import torch, secant

    os.environ["TRAINER_PID"] = str(os.getpid())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.argv[1] == "fork":
        multiprocessing.util.register_after_fork(interrupt_worker, interrupt_worker)
    multiprocessing.set_forkserver_preload([])
    model = torch.nn.Linear(1, 1)
    loader = torch.utils.data.DataLoader(torch.ones(8, 1), 4, num_workers=1, multiprocessing_context=sys.argv[1])
    try:
        secant.fit(model, lambda x: model(x).square().mean(), loader, epochs=1, progress=False)
    except KeyboardInterrupt as interrupt:
        print(interrupt.result.iterations, interrupt.__cause__, signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires all three start methods")
@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_iteration_completes_after_sigint_during_worker_startup(start_method, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    process = subprocess.run(
        [sys.executable, script, start_method], env=environment, capture_output=True, text=True, timeout=120
    )
    assert process.stdout.strip() == "1 None set()", process.stderr
