"""Starting real processes on loopback, and waiting for them."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "scripts"
PATIENCE = 600  # seconds; no test that passes waits this long
AWKWARD = ["two words", "it's", '"quoted"', "$HOME", "`id`", "*", "", "a\\b", "é;&|", "--port=1", "new\nline"]
PRINT_ARGUMENTS = "import json, sys; print(json.dumps(sys.argv[1:]))"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def environment(**variables):
    """Ours, without any sign of a launcher that may be running the tests themselves."""
    foreign = ("SLURM_", "SBATCH_", "OMPI_", "PMIX_", "MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return kept | {"JAX_NUM_CPU_DEVICES": "1"} | {name: str(value) for name, value in variables.items()}


def run(*command, env=None, cwd=None):
    with started(*command, env=env, cwd=cwd) as process:
        return finish(process)


@contextmanager
def started(*command, env=None, cwd=None):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    words = [str(word) for word in command]
    with subprocess.Popen(words, env=env or environment(), cwd=cwd, text=True, process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    output, errors = process.communicate(timeout=PATIENCE)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def wait_until(condition, unless=lambda: False):
    deadline = time.monotonic() + PATIENCE
    while not (answer := condition()):
        problem = unless()
        assert not problem or condition(), problem
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return answer


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def install_program(folder, name, text):
    """Write a stand-in, and return a PATH that finds it first."""
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"
