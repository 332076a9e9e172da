"""The launchers, with small programs in place of the trainer, and a stand-in ssh that runs its command here."""

import json
import os
import signal
import sys

import pytest

from tests.cluster.support import (
    AWKWARD,
    PRINT_ARGUMENTS,
    ROOT,
    SCRIPTS,
    environment,
    finish,
    install_program,
    is_running,
    run,
    started,
    wait_until,
)

# As the real one does, it joins its words for another shell, in another folder, with none of the caller's variables.
SSH = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do [ "$1" = -o ] && shift; shift; done
host=$1; shift
[ "$host" != down ] || { echo "ssh: connect to host down: No route to host" >&2; exit 255; }
cd / && exec env -i PATH=/usr/bin:/bin "ON_HOST=$host" sh -c "$*"
"""
SAVES_WHEN_ASKED = """
trap 'sleep 0.3; echo saving; echo TERM >saved$RANK; exit 0' TERM
trap 'echo USR1 >saved$RANK; exit 0' USR1
echo $$ >ready$RANK
for _ in $(seq 3000); do sleep 0.1; done
"""


@pytest.fixture
def env(tmp_path):
    return environment(PATH=install_program(tmp_path / "bin", "ssh", SSH))


@pytest.fixture(params=["local", "hosts"])
def launcher(request, tmp_path):
    (tmp_path / "hosts").write_text("one\ntwo\n")
    where = ["-n", "2"] if request.param == "local" else ["--hostfile", tmp_path / "hosts"]
    return [SCRIPTS / f"launch_{request.param}.sh", *where]


def both(folder, name):
    """What each rank wrote to its file of this name, once both have."""
    texts = [path.read_text().strip() for path in folder.glob(f"{name}[01]")]
    return texts if len(texts) == 2 and all(texts) else None


def test_arguments_arrive_unharmed_and_lines_are_labelled(launcher, env, tmp_path):
    folder = tmp_path / "it's a $folder"
    folder.mkdir()
    program = PRINT_ARGUMENTS + "; import os; sys.stderr.write(os.getcwd())"
    done = run(*launcher, sys.executable, "-c", program, *AWKWARD, env=env, cwd=folder)
    assert done.returncode == 0
    assert sorted(done.stdout.splitlines()) == [f"[{rank}] {json.dumps(AWKWARD)}" for rank in (0, 1)]
    assert sorted(done.stderr.splitlines()) == [f"[{rank}] {folder}" for rank in (0, 1)]


def test_one_failure_ends_even_a_rank_that_ignores_signals(launcher, env, tmp_path):
    program = """
    trap '' TERM USR2
    sleep 3000 & echo $! >child$RANK
    if [ $RANK = 1 ]; then until [ -s child0 ]; do sleep 0.1; done; exit 7; fi
    wait
    """
    done = run(*launcher, "--grace=1", "bash", "-c", program, env=env, cwd=tmp_path)
    assert done.returncode == 7
    assert "Rank 1 exited with status 7" in done.stderr
    wait_until(lambda: not any(map(is_running, both(tmp_path, "child"))))


@pytest.mark.parametrize(("sent", "received"), [("TERM", "TERM"), ("USR1", "USR1"), ("INT", "TERM"), ("HUP", "TERM")])
def test_signals_reach_every_rank(launcher, env, tmp_path, sent, received):
    # A shell can't trap a signal that was ignored when it started, as these may be in a test runner.
    restore = ["env", "--default-signal=INT,HUP"]
    with started(*restore, *launcher, "bash", "-c", SAVES_WHEN_ASKED, env=env, cwd=tmp_path) as process:
        wait_until(lambda: both(tmp_path, "ready"))
        os.killpg(process.pid, signal.Signals[f"SIG{sent}"])
        assert finish(process).returncode == 0
    assert both(tmp_path, "saved") == [received] * 2


def test_a_trainer_under_a_wrapper_script_has_time_to_save(launcher, env, tmp_path):
    wrapper = ["bash", "-c", 'bash -c "$0"; true', SAVES_WHEN_ASKED]
    with started(*launcher, "--grace=600", *wrapper, env=env, cwd=tmp_path) as process:
        wait_until(lambda: both(tmp_path, "ready"))
        process.terminate()
        finish(process)
    assert both(tmp_path, "saved") == ["TERM"] * 2


def test_ranks_save_and_stop_when_the_launcher_is_killed(launcher, env, tmp_path):
    with started(*launcher, "bash", "-c", SAVES_WHEN_ASKED, env=env | {"TMPDIR": tmp_path}, cwd=tmp_path):
        ranks = wait_until(lambda: both(tmp_path, "ready"))
    wait_until(lambda: not any(map(is_running, ranks)))
    assert both(tmp_path, "saved") == ["TERM"] * 2


def test_a_hostfile_gives_ranks_and_variables_and_the_dry_run_says_the_same(env, tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf# racks\r\nme@one slots=2 # new\r\n\r\n  two\r\ntwo")
    show = 'echo "$ON_HOST $RANK/$WORLD_SIZE $LOCAL_RANK $MASTER_ADDR:$MASTER_PORT $NCCL_X $ASKED $GIVEN ${PRIVATE:-}."'
    launcher = [SCRIPTS / "launch_hosts.sh", "--hostfile=hosts", "--port", "6000", "--env=ASKED", "--env", "GIVEN=$g"]
    env |= {"NCCL_X": "a 'b'", "ASKED": "yes", "PRIVATE": "no"}
    places = ["me@one 0/4 0", "me@one 1/4 1", "two 2/4 0", "two 3/4 1"]
    expected = [f"{place} one:6000 a 'b' yes $g ." for place in places]

    done = run(*launcher, "sh", "-c", show, env=env, cwd=tmp_path)
    assert sorted(done.stdout.splitlines()) == [f"[{rank}] {line}" for rank, line in enumerate(expected)]
    dry = run(*launcher, "--dry-run", "sh", "-c", show, env=env, cwd=tmp_path)
    assert [line.split()[0] for line in dry.stdout.splitlines()] == ["ssh"] * 4
    assert run("bash", "-c", dry.stdout, env=env).stdout.splitlines() == expected


def test_a_host_that_is_down_ends_the_job(env, tmp_path):
    (tmp_path / "hosts").write_text("one\ndown\n")
    done = run(SCRIPTS / "launch_hosts.sh", "--hostfile=hosts", "--grace=1", "sleep", "3000", env=env, cwd=tmp_path)
    assert done.returncode == 255
    assert "Rank 1 exited" in done.stderr


@pytest.mark.parametrize(
    ("words", "hosts", "message"),
    [
        ("launch_local.sh true", "", "number of processes"),
        ("launch_local.sh -n 0 true", "", "but is '0'"),
        ("launch_local.sh -n 2", "", "Name a command"),
        ("launch_local.sh -n 2 --config=tiny", "", "--config is not an option"),
        ("launch_hosts.sh --hostfile nowhere true", "", "Can't read the hostfile nowhere"),
        ("launch_hosts.sh --hostfile hosts true", "# none\n", "names no hosts"),
        ("launch_hosts.sh --hostfile hosts true", "one\ntwo slots=x\n", "hosts, line 2"),
        ("launch_hosts.sh --hostfile hosts true", "-v\n", "hosts, line 1"),
        ("launch_hosts.sh --hostfile hosts --env UNSET true", "one\n", "not set"),
        ("train.sbatch --nodes=2 true", "", "Slurm's options go before"),
        ("train.sbatch --mounts=/a:/b true", "", "--mounts needs --image"),
        ("train.sbatch true", "", "with sbatch"),
    ],
)
def test_mistakes_are_named(words, hosts, message, env, tmp_path):
    (tmp_path / "hosts").write_text(hosts)
    script, *rest = words.split()
    done = run(SCRIPTS / script, *rest, env=env, cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ("my#jax:1", "--container-image=my#jax:1|--container-mounts={0}:{0},/a b:/c|--container-workdir={0}"),
        ("/jax.sif", "apptainer|exec|--nv|--bind|{0}:{0},/a b:/c|--pwd|{0}|/jax.sif"),
    ],
)
def test_the_sbatch_script_asks_for_a_container(image, expected, tmp_path):
    path = install_program(tmp_path / "bin", "srun", "#!/bin/sh\nprintf '%s|' \"$@\"\n")
    words = [f"--image={image}", "--mounts", "/a b:/c", "jaxgpt", "train"]
    done = run(SCRIPTS / "train.sbatch", *words, env=environment(PATH=path, SLURM_JOB_ID=1), cwd=tmp_path)
    assert done.stdout.endswith(f"|{expected.format(tmp_path)}|jaxgpt|train|")


@pytest.mark.cluster
def test_shellcheck():
    done = run("shellcheck", "-x", *SCRIPTS.glob("*.sh"), SCRIPTS / "train.sbatch", ROOT / ".ci/install-cluster-tools")
    assert done.returncode == 0, done.stdout
