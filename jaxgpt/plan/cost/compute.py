"""Seconds of one device's own work, forward and backward: matmuls at their rate, and the rest at memory's."""

from jaxgpt.cluster.profile import HardwareProfile
from jaxgpt.model.loss import chunk_tokens
from jaxgpt.model.recompute import KEPT
from jaxgpt.plan.cost.memory import layer_kept
from jaxgpt.plan.cost.share import Share

_TILE = 128 * 128
_FP8_GAIN = 1250 / 700
_KERNELS_BESIDE_MATMULS = 24


def layer_seconds(share: Share, hardware: HardwareProfile) -> float:
    kept, hidden, tokens = KEPT[share.strategy.recompute], share.model.hidden_size, share.tokens // share.pieces
    # Each matmul, with the kept activation that saves running it again. Nothing needs the last one's output.
    matmuls = [(hidden, share.qkv_channels, "qkv"), (share.query_channels, hidden, "residual")]
    matmuls += [(hidden, share.mlp_channels, "mlp_hidden")] * share.mlp_inputs + [(share.mlp_channels, hidden, "")]
    seconds = _KERNELS_BESIDE_MATMULS * hardware.matmul[share.precision].latency_seconds
    for inputs, outputs, name in matmuls:
        again = name not in ("", *kept)
        seconds += _linear_seconds(share, hardware, tokens, inputs, outputs, again, share.fp8)
    attention = attention_seconds(share, hardware, again="attention" not in kept)
    moved = _layer_bytes(share) + share.fp8 * sum(_fp8_bytes(share, *matmul[:2]) for matmul in matmuls)
    return share.pieces * seconds + attention + moved / hardware.memory_bytes_per_second


def _layer_bytes(share: Share) -> float:
    """The passes beside the matmuls. The counts were read from steps compiled for H100s."""
    model = share.model
    activation = {"gelu_tanh": 4, "gelu": 6, "swiglu": 9}[model.activation] * share.mlp_channels
    rotary = 2 * (share.query_channels + share.qkv_channels) * bool(model.rotary_channels)
    moved = (32 if model.hidden_dropout else 22) * share.residual_bytes
    moved += share.tokens * share.width * (activation + rotary + model.bias * share.qkv_channels)
    # A loop copies into and out of the stash, slices the weights, and adds to the accumulator in a pass of its own.
    return moved if share.unrolled else moved + 3 * layer_kept(share) + (14 + 6 * share.width) * share.layer_matrices


def _fp8_bytes(share: Share, inputs: int, outputs: int) -> float:
    """Each operand is read for its scale, and then written in fp8 for each of its two uses."""
    return (2 + 2 * share.width) * share.tokens * (inputs + outputs) + (2 + 3 * share.width) * inputs * outputs


def attention_seconds(share: Share, hardware: HardwareProfile, again: bool) -> float:
    cost, rate = share.attention_cost, hardware.matmul[share.precision].flops_per_second
    each = cost.product_flops / (cost.matmul_share * rate) + cost.product_bytes / hardware.memory_bytes_per_second
    return (7 + 2 * again) * each


def head_seconds(share: Share, hardware: HardwareProfile) -> float:
    rows = share.vocabulary_rows
    chunk = chunk_tokens(share.tokens, rows)
    chunks = -(-share.tokens // chunk)
    moved = chunks * (3 * share.width * chunk * rows + 8 * share.table) + 8 * share.branch_bytes
    matmuls = chunks * _linear_seconds(share, hardware, chunk, share.model.hidden_size, rows, again=False)
    return matmuls + moved / hardware.memory_bytes_per_second


def embedding_seconds(share: Share, hardware: HardwareProfile) -> float:
    moved = 16 * (share.table + share.position_table) + 10 * share.branch_bytes
    return moved / hardware.memory_bytes_per_second + 4 * hardware.matmul[share.precision].latency_seconds


def optimizer_seconds(state_bytes: float, other_bytes: float, hardware: HardwareProfile) -> float:
    """Adam reads and writes its state and reads the gradient twice; weights and accumulators are made afresh."""
    return (3 * state_bytes + other_bytes) / hardware.memory_bytes_per_second


def _linear_seconds(
    share: Share, hardware: HardwareProfile, tokens: int, inputs: int, outputs: int, again: bool, fp8: bool = False
) -> float:
    matmul = hardware.matmul[share.precision]
    rate = (
        _FP8_GAIN * hardware.matmul["bf16"].flops_per_second if fp8 and hardware.capability else matmul.flops_per_second
    )

    def product(rows: int, inner: int, columns: int) -> float:
        # On average a GPU's last wave of tiles is half empty.
        flops = 2 * inner * (rows * columns + hardware.cores * _TILE / 2)
        moved = share.width * (rows * inner + inner * columns + rows * columns)
        return matmul.latency_seconds + max(flops / rate, moved / hardware.memory_bytes_per_second)

    forward = product(tokens, inputs, outputs)
    return (1 + again) * forward + product(tokens, outputs, inputs) + product(inputs, tokens, outputs)
