"""Reading a launcher's variables. Nothing here connects to anything."""

import socket
from types import SimpleNamespace

import jax
import pytest

from jaxgpt.cluster import processes
from jaxgpt.cluster.launch import first_node, gpu_view, own_gpu, read_launch
from jaxgpt.errors import UserError

TORCH = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "6000"}
MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
BATCH = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "16", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
STEP = BATCH | {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "9", "SLURM_STEP_NODELIST": "gpu[07-08]"}
ALONE = [
    {},
    BATCH,
    BATCH | {"SLURM_STEP_NUM_TASKS": "1"},
    STEP | {"RANK": "0", "WORLD_SIZE": "1"},
    {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"},
    {"RANK": "", "WORLD_SIZE": ""},
    {"MASTER_ADDR": "127.0.0.1", "KUBERNETES_SERVICE_HOST": "127.0.0.1"},
]


@pytest.mark.parametrize("variables", ALONE)
def test_a_process_that_is_alone_opens_nothing(variables, monkeypatch):
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: pytest.fail("joined a cluster"))
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("opened a socket"))
    processes.join(1)
    processes.barrier("alone")
    processes.require_agreement({"seed": 1})
    assert processes.from_first(lambda: (1, 2)) == [1, 2]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TORCH, (3, 4, "head:6000")),
        (TORCH | {"MASTER_ADDR": "fd00::1"}, (3, 4, "[fd00::1]:6000")),
        (TORCH | {"TORCHELASTIC_USE_AGENT_STORE": "True"}, (3, 4, "head:6001")),
        (STEP | TORCH, (3, 4, "head:6000")),
        (STEP | MPI | {"MASTER_PORT": "7000"}, (1, 2, "127.0.0.1:7000")),
        (STEP | {"MASTER_PORT": "7000"}, (9, 16, "gpu07:7000")),
        (STEP | {"MASTER_PORT": "7000", "SLURM_STEP_NUM_NODES": "1"}, (9, 16, "127.0.0.1:7000")),
        (STEP | {"WORLD_SIZE": "16", "MASTER_ADDR": "fast", "MASTER_PORT": "7000"}, (9, 16, "fast:7000")),
    ],
)
def test_rank_size_and_meeting_point(variables, expected):
    launch = read_launch(variables)
    assert (launch.rank, launch.size, launch.address) == expected


def test_a_jobs_tasks_share_a_port_that_the_next_job_does_not():
    port = read_launch(STEP).port
    assert read_launch(STEP | {"SLURM_PROCID": "0"}).port == port != read_launch(STEP | {"SLURM_JOB_ID": "78"}).port


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b[1-2]", "a"), ("n[007-010,3]", "n007"), ("n[5,9],m", "n5"), ("r[2-3]-n[07,09]-ib", "r2-n07-ib")],
)
def test_first_node(nodes, first):
    assert first_node(nodes) == first


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "8"}, "Only one of RANK and WORLD_SIZE"),
        ({"RANK": "2"}, "Only one of RANK and WORLD_SIZE"),
        (TORCH | {"RANK": "4"}, "RANK is 4 and WORLD_SIZE is 4"),
        (TORCH | {"RANK": "-1"}, "RANK must be a whole number"),
        (TORCH | {"MASTER_PORT": "70000"}, "MASTER_PORT is 70000"),
        (TORCH | {"MASTER_ADDR": ""}, "Set MASTER_ADDR"),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "mpirun -x MASTER_ADDR"),
    ],
)
def test_bad_variables_are_named(variables, message):
    with pytest.raises(UserError, match=message):
        read_launch(variables)


@pytest.mark.parametrize(
    ("sharers", "visible", "variables", "gpu"),
    [
        ([9], 8, STEP, None),  # a task per node
        (range(8, 16), 8, STEP, 1),  # a task per GPU, all visible
        (range(8, 16), 1, STEP, None),  # a task per GPU, each confined to its own
        ([8, 9], 4, STEP | {"SLURM_GPUS_PER_TASK": "h100:4"}, None),
        (range(8, 16), 8, STEP | {"SLURM_GPUS_PER_TASK": "1"}, 1),  # --gpu-bind=none
        ([1, 5, 9, 13], 4, TORCH, 2),  # ranks dealt round the hosts
        ([8, 9], 0, TORCH, None),
        ([8, 9], 8, TORCH | {"JAX_CUDA_VISIBLE_DEVICES": "4,6", "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}, 6),
    ],
)
def test_which_gpu_a_process_takes(sharers, visible, variables, gpu):
    assert own_gpu(9, list(sharers), visible, variables) == gpu


def test_processes_share_out_only_the_gpus_that_they_all_see():
    assert gpu_view({"CUDA_VISIBLE_DEVICES": "0,1"}) != gpu_view({"CUDA_VISIBLE_DEVICES": "2,3"})
    assert gpu_view({"JAX_LOCAL_DEVICE_IDS": "0"}) != gpu_view({})
    with pytest.raises(UserError, match="3 processes on one host share 2 visible GPUs"):
        own_gpu(0, [0, 1, 2], 2, TORCH)


@pytest.mark.parametrize(
    ("views", "variables", "warns"),
    [(["0", "0"], {"SLURM_GPUS_PER_TASK": "1"}, True), (["0", "1"], {}, False), (["0,1", "0,1"], {}, False)],
    ids=["device cgroups", "only a variable", "gpus-per-node"],
)
def test_tasks_that_cannot_see_each_others_gpus_are_warned(views, variables, warns, monkeypatch, caplog):
    own, other = (STEP | variables | {"SLURM_PROCID": "0", "CUDA_VISIBLE_DEVICES": view} for view in views)
    answers = iter([lambda seat: {0: seat, 1: [gpu_view(other), 1]}, lambda value: {0: value} if value else {}])
    monkeypatch.setattr("os.environ", own)
    monkeypatch.setattr(processes, "gather", lambda value: next(answers)(value))
    monkeypatch.setattr(processes, "jax", SimpleNamespace(config=SimpleNamespace(values={"jax_platforms": None})))
    processes._share_out_gpus(read_launch(own))
    assert ("--gpus-per-node" in caplog.text) == warns


def test_a_port_in_use_is_named(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: pytest.fail("shared a port"))
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other_job:  # as gRPC listens
        port = str(other_job.getsockname()[1])
        monkeypatch.setattr("os.environ", TORCH | {"RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port})
        with pytest.raises(UserError, match=f"port {port}.*MASTER_PORT"):
            processes.join(1)
