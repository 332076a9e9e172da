"""Telling GPUs by their names. The devices here are stand-ins, which say nothing of what a real one reports."""

from types import SimpleNamespace

import jax
import pytest

from jaxgpt.cluster.hardware import compute_capability, peak_flops
from jaxgpt.cluster.profile import data_sheet, devices_at_hand
from jaxgpt.cluster.targets import Target


def gpu(kind, **attributes):
    return SimpleNamespace(platform="gpu", device_kind=kind, **attributes)


@pytest.mark.parametrize(
    ("kind", "precision", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989.4),
        ("NVIDIA H100 PCIe", "fp16", 756),
        ("NVIDIA H200 NVL", "bf16", 835),
        ("NVIDIA A100-SXM4-40GB", "fp32", 156),
        ("NVIDIA A100-PCIE-40GB", "bf16", 312),
        ("NVIDIA B200", "bf16", 2250),
        ("NVIDIA GB200", "bf16", 2500),
        ("NVIDIA GH200 480GB", "bf16", 989.4),
        ("NVIDIA H800", "bf16", 989.4),
        ("NVIDIA H20", "bf16", 148),
        ("NVIDIA L40S", "bf16", 362),
        ("NVIDIA L40", "bf16", 181),
        ("NVIDIA GeForce RTX 4090", "fp16", 165.2),
        ("NVIDIA GeForce RTX 3090 Ti", "bf16", 80),
        ("NVIDIA RTX 6000 Ada Generation", "bf16", 364.2),
        ("Tesla T4", "fp16", 65),
        ("Tesla T4", "fp32", 8.1),
    ],
)
def test_peaks_of_known_gpus(kind, precision, tflops):
    assert peak_flops(kind, precision) == pytest.approx(tflops * 1e12)


@pytest.mark.parametrize(
    "kind",
    [
        "cpu",
        "NVIDIA RTX A1000",
        "NVIDIA RTX A4000",
        "NVIDIA T400",
        "Quadro RTX 6000",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA GeForce RTX 4080 SUPER",
        "NVIDIA H100 80GB HBM3 MIG 1g.10gb",
    ],
)
def test_a_name_that_only_resembles_a_known_one_has_no_peak(kind):
    assert peak_flops(kind, "bf16") is None


@pytest.mark.parametrize(
    ("device", "capability"),
    [
        (gpu("Tesla T4", compute_capability="7.5", device_vendor="NVIDIA Corporation"), 7.5),
        (gpu("GRID A100X-40C", compute_capability="8.0"), 8.0),
        (gpu("NVIDIA B300 SXM6 AC", compute_capability="10.3a"), 10.3),
        (gpu("NVIDIA L40S"), 8.9),
        (gpu("NVIDIA Z1"), None),
        (gpu("AMD Instinct MI300X", compute_capability="gfx942"), None),
        (gpu("Intel Max 1550", compute_capability="12.60", device_vendor="Intel"), None),
    ],
)
def test_compute_capability(device, capability):
    assert compute_capability(device) == capability


@pytest.mark.parametrize(
    ("kind", "source", "link"),
    [
        ("NVIDIA H100 80GB HBM3", "H100 data sheet", 450e9),
        ("NVIDIA H800", "H800 data sheet", 200e9),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe data sheet", 32e9),
        ("NVIDIA GeForce RTX 4090", "RTX 4090 data sheet", 32e9),
        ("NVIDIA RTX A1000", "a guess", 32e9),
    ],
)
def test_the_planner_counts_on_nvlink_only_where_there_is_one(kind, source, link, monkeypatch, caplog):
    devices = [gpu(kind, compute_capability="8.6", core_count=18, partition_index=n // 2) for n in range(4)]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    found = devices_at_hand()
    assert (found.device, found.hosts, found.devices_per_host, found.capability, found.cores) == (kind, 2, 2, 8.6, 18)
    assert source in found.source
    assert found.nearest_link("all_reduce", 2, 2, False).bytes_per_second == pytest.approx(0.8 * link)
    assert (f"no data sheet for {kind}" in caplog.text) == (source == "a guess")


def test_the_b200_has_a_data_sheet():
    sheet = data_sheet(Target.parse("b200:8"))
    assert (sheet.capability, sheet.matmul["bf16"].flops_per_second) == (10, pytest.approx(0.72 * 2250e12))
